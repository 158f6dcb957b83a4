#pragma once

#include <memory>

#include "engine/decoder.h"
#include "server/servables/generation/job.h"

namespace onnxd {

// A loaded model that generates text or transcribes speech.
struct Generator {
  std::shared_ptr<const Decoder> decoder;
  std::shared_ptr<const JobFactory> jobs;
};

}  // namespace onnxd
