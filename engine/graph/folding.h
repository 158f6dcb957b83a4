// Constant folding.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <span>

#include "engine/base/limits.h"
#include "engine/graph/graph.h"

namespace onnxd {

// Runs `op` on its constant inputs and makes constants of its outputs. False, with nothing changed,
// if an output is not a tensor.
absl::StatusOr<bool> FoldOperands(const Operator& op, const NodeOperands& operands,
                                  const RunEnvironment& environment);

// The total size in bytes of the values whose shapes are known.
int64_t StaticBytes(std::span<const ValueInfo* const> infos);

// The memory and time that folding may take in one load. A node whose output is far larger than
// its inputs, such as a large ConstantOfShape, is cheaper to run each time than to keep.
class FoldingBudget {
 public:
  // `load` can also cancel folding.
  explicit FoldingBudget(const ModelLimits& limits, const RunControl& load = {})
      : bytes_left_(limits.max_folded_bytes),
        control_{std::min(load.deadline, RunControl::Clock::now() +
                                             std::chrono::seconds(limits.max_folding_seconds)),
                 load.cancelled} {}

  // True if the node's outputs may be kept, in which case they are counted.
  bool Grant(const NodeOperands& operands);

  const RunControl& control() const { return control_; }

 private:
  int64_t bytes_left_;
  RunControl control_;
};

}  // namespace onnxd
