// Runs a large batch a few rows at a time, so that its memory does not grow with the batch.
#pragma once

#include <span>
#include <vector>

#include "engine/runtime/executor.h"

namespace onnxd {

// Gives what program.Run gives, for a graph whose rows are proved independent (see Batching).
absl::StatusOr<std::vector<Value>> RunInSlices(const Program& program,
                                               std::span<const Value> inputs,
                                               const RunEnvironment& environment);

}  // namespace onnxd
