// Transcribes an audio file with Whisper, as transformers does.
#pragma once

#include <memory>

#include "server/servables/generation/generator_folder.h"
#include "server/servables/generation/job.h"

namespace onnxd {

// Its jobs must not outlive it.
std::shared_ptr<const JobFactory> MakeSpeechJobs(const GeneratorFolder& folder);

}  // namespace onnxd
