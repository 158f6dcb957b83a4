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

  // Never retries: the error is in the model itself.
  LoadRetry() = default;

  // Returns the retry plan that follows this one, after a load that took `load_time` and gave
  // `findings`.
  LoadRetry After(std::span<const Finding> findings, Clock::duration load_time) const;

  // Whether the failure is transient (caused by the server, not the model), and so will be retried.
  bool transient() const { return failures_ > 0; }
  int failures() const { return failures_; }

  bool IsDue() const;

 private:
  // The number of consecutive transient failures.
  int failures_ = 0;
  Clock::time_point time_;
  // A load that ran out of memory is retried early once memory use drops below this.
  int64_t memory_mark_ = 0;
};

}  // namespace onnxd
