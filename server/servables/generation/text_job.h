// Generates text from a prompt or a conversation.
#pragma once

#include <memory>

#include "server/servables/generation/generator_folder.h"
#include "server/servables/generation/job.h"

namespace onnxd {

// Its requests must have been through ApplyOptionInputs. Its jobs must not outlive it.
std::shared_ptr<const JobFactory> MakeTextJobs(const GeneratorFolder& folder);

}  // namespace onnxd
