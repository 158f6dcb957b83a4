// When to try a failed load again, although its files have not changed.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>

#include "engine/graph/finding.h"

namespace onnxd {

class LoadRetry {
 public:
  using Clock = std::chrono::steady_clock;

  // Never: the fault is in the model.
  LoadRetry() = default;

  // The plan after a load that took `load_time` and gave `findings`, where this was the plan
  // before.
  LoadRetry After(std::span<const Finding> findings, Clock::duration load_time) const;

  // Whether the failure is the server's trouble, and so will be tried again.
  bool transient() const { return failures_ > 0; }
  int failures() const { return failures_; }

  bool IsDue() const;

 private:
  // Transient ones in a row.
  int failures_ = 0;
  Clock::time_point time_;
  // A load that lacked memory is due sooner, once the memory in use is below this.
  int64_t memory_mark_ = 0;
};

}  // namespace onnxd
