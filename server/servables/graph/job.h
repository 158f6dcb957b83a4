#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"
#include "server/metrics/model_stats.h"

namespace onnxd {

struct JobResult {
  absl::StatusOr<std::vector<NamedValue>> outputs;
  int64_t rows = 0;
  std::chrono::nanoseconds queue_time{0};
  ComputeTimes compute;
};

// One request for a run. The fields mean what InferRequest's do.
struct Job {
  // They have passed Model::Validate.
  std::vector<NamedValue> inputs;
  std::vector<std::string> outputs;
  uint64_t priority = 0;
  std::chrono::microseconds timeout{0};
  RunControl control;
  // Called once, with no lock held. It must keep the model alive until then.
  std::function<void(JobResult)> done;
};

}  // namespace onnxd
