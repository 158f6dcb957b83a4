// Paces cancellation checks by the work done. It is for loops in which one iteration may cost a few
// operations or billions, so that checking every N iterations would not do.
#pragma once

#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd {

// Each thread needs its own meter. Once ShouldStop returns true, return
// RunContext::CheckInterrupt().
class WorkMeter {
 public:
  explicit WorkMeter(const Parallel& parallel) : parallel_(parallel) {}

  // Counts `operations` more, and checks for cancellation about once a millisecond.
  bool ShouldStop(int64_t operations) {
    operations_ += operations;
    if (operations_ < kBetweenChecks) return false;
    if (parallel_.Interrupted()) return true;
    operations_ = 0;
    return false;
  }

 private:
  static constexpr int64_t kBetweenChecks = 1 << 20;

  const Parallel& parallel_;
  int64_t operations_ = 0;
};

}  // namespace onnxd
