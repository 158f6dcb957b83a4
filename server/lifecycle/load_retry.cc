#include "server/lifecycle/load_retry.h"

#include <algorithm>

#include "engine/base/memory.h"
#include "server/servables/transient_faults.h"

namespace onnxd {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kFirstBackoff{500};
constexpr milliseconds kMaxBackoff{8000};
// A load that lacks memory fills the budget before it fails, which holds up requests.
constexpr milliseconds kMaxMemoryBackoff{64'000};
// Retries take at most a tenth of a thread's time.
constexpr int kWaitPerLoadTime = 10;

}  // namespace

LoadRetry LoadRetry::After(std::span<const Finding> findings, Clock::duration load_time) const {
  LoadRetry next;
  if (!AreTransient(findings)) return next;
  const bool lacked_memory = HasMemoryShortage(findings);
  const milliseconds backoff = std::min(kFirstBackoff * (1 << std::min(failures_, 10)),
                                        lacked_memory ? kMaxMemoryBackoff : kMaxBackoff);
  next.failures_ = failures_ + 1;
  next.time_ = Clock::now() + std::max<Clock::duration>(backoff, kWaitPerLoadTime * load_time);
  if (lacked_memory) {
    // The threshold only falls, so that fluctuating traffic does not trigger one retry after
    // another.
    next.memory_mark_ = MemoryInUse() - MemoryBudget() / 64;
    if (memory_mark_ != 0) next.memory_mark_ = std::min(next.memory_mark_, memory_mark_);
  }
  return next;
}

bool LoadRetry::IsDue() const {
  return transient() && (Clock::now() >= time_ || MemoryInUse() < memory_mark_);
}

}  // namespace onnxd
