// For loops whose steps range from a few operations to billions, so that no fixed number of steps
// between two interruption checks will do.
#pragma once

#include <cstdint>

#include "engine/graph/run_context.h"

namespace onnxd {

// Each thread needs its own. A kernel that it has stopped returns RunContext::CheckInterrupt().
class WorkMeter {
 public:
  explicit WorkMeter(const RunContext& run) : run_(run) {}

  // Counts `operations` more, and asks the run once they add up to about a millisecond.
  bool ShouldStop(int64_t operations) {
    operations_ += operations;
    if (operations_ < kBetweenChecks) return false;
    if (!run_.CheckInterrupt().ok()) return true;
    operations_ = 0;
    return false;
  }

 private:
  static constexpr int64_t kBetweenChecks = 1 << 20;

  const RunContext& run_;
  int64_t operations_ = 0;
};

}  // namespace onnxd
