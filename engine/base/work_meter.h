// For loops whose steps range from a few operations to billions, so that no fixed number of steps
// between two interruption checks will do.
#pragma once

#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd {

// Each thread needs its own. An operator that it has stopped returns RunContext::CheckInterrupt().
class WorkMeter {
 public:
  explicit WorkMeter(const Parallel& parallel) : parallel_(parallel) {}

  // Counts `operations` more, and asks the run once they add up to about a millisecond.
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
