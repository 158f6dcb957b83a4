// Runs a model that is not published yet, for its warm-up or an upload's samples.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"

namespace onnxd {

class Scheduler;

// Waits for a worker, so that a load takes no more than its fair share of the threads. With no
// scheduler, it runs on this thread.
absl::StatusOr<std::vector<NamedValue>> RunTrial(const Model& model,
                                                 std::span<const NamedValue> inputs,
                                                 const RunControl& control, Scheduler* scheduler);

}  // namespace onnxd
