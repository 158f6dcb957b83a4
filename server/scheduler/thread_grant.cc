#include "server/scheduler/thread_grant.h"

#include <algorithm>
#include <bit>

namespace onnxd {
namespace {

// A run gets one thread for each 10 µs that it takes.
constexpr double kSecondsPerThread = 10e-6;

}  // namespace

int ThreadsToGrant(const ThreadDemand& demand) {
  const int64_t idle_share = (demand.threads - demand.granted) / (demand.waiting + 1);
  // Workers leave an earlier run as later ones arrive, so an even share of the threads will become
  // free in any case.
  const int64_t even_share = demand.threads / (demand.runs + demand.waiting + 1);
  auto threads = static_cast<double>(std::max(idle_share, even_share));
  if (demand.cost_seconds > 0) threads = std::min(threads, demand.cost_seconds / kSecondsPerThread);
  if (threads >= demand.threads) return demand.threads;
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::max(threads, 1.0))));
}

}  // namespace onnxd
