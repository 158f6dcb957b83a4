#include "server/servables/graph/memory_wait.h"

#include <algorithm>
#include <utility>

#include "server/scheduler/scheduler.h"

namespace onnxd {
namespace {

using Clock = MemoryWait::Clock;

// With these retry settings, a request that can never fit beside the loaded models fails after 0.6
// s.
constexpr int kMaxRetries = 5;
constexpr Clock::duration kFirstBackoff = std::chrono::milliseconds(20);
constexpr Clock::duration kMaxBackoff = std::chrono::milliseconds(320);
// How long a request waits for the runs that were in progress when it failed.
constexpr Clock::duration kMaxWaitForRuns = std::chrono::seconds(30);

std::atomic<int> process_waits = 0;
std::atomic<bool> retry_in_progress = false;

}  // namespace

MemoryWait::MemoryWait(std::atomic<int>& model_waits) : model_waits_(model_waits) {
  ++model_waits_;
  ++process_waits;
}

MemoryWait::~MemoryWait() {
  EndRetry();
  --process_waits;
  --model_waits_;
}

bool MemoryWait::AnyInProcess() { return process_waits.load(std::memory_order_relaxed) > 0; }

bool MemoryWait::PlanRetry(Clock::duration run_time, const Scheduler& scheduler) {
  EndRetry();
  const Clock::time_point now = Clock::now();
  // A run that was in progress at the last failure may still hold the memory, so this failure says
  // nothing about whether the request can fit.
  const bool blocked =
      now - first_failure_ < kMaxWaitForRuns && scheduler.HasStepOlderThan(counted_failure_);
  if (!blocked) {
    counted_failure_ = now;
    if (++counted_failures_ > kMaxRetries) return false;
  }
  backoff_ = std::clamp(2 * backoff_, kFirstBackoff, kMaxBackoff);
  // A run that fails late must not keep a thread busy for the whole of a long wait.
  retry_time_ = now + (blocked ? std::max(backoff_, run_time) : backoff_);
  return true;
}

bool MemoryWait::TryBeginRetry() {
  retrying_ = !retry_in_progress.exchange(true);
  return retrying_;
}

void MemoryWait::EndRetry() {
  if (std::exchange(retrying_, false)) retry_in_progress = false;
}

}  // namespace onnxd
