// How many threads a run gets.
#pragma once

#include <cstdint>

namespace onnxd {

struct ThreadDemand {
  // The size of the whole thread pool.
  int threads = 1;
  // The other runs in progress, and the threads that were granted to them together.
  int runs = 0;
  int granted = 0;
  // The runs that could start now, apart from this one.
  int64_t waiting = 0;
  // How long this run should take; 0 if unknown.
  double cost_seconds = 0;
};

// Returns the larger of the run's portion of the idle threads and an equal split of the whole pool.
// A short run gets fewer, since waking a thread would cost more than it saves. The result is a
// power of two or the whole pool, because the engine makes a plan for each count.
int ThreadsToGrant(const ThreadDemand& demand);

}  // namespace onnxd
