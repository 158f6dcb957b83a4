#include "server/servables/ensemble/step_gate.h"

#include <vector>

#include "absl/strings/str_format.h"

namespace onnxd {

void StepGate::Enter(const RunControl& control, Callback then) {
  absl::ReleasableMutexLock lock(mutex_);
  if (free_ > 0 && waiters_.empty()) {
    --free_;
    lock.Release();
    return then(absl::OkStatus());
  }
  const int64_t most = scheduler_.options().max_queue_size;
  if (most > 0 && std::ssize(waiters_) >= most) {
    lock.Release();
    return then(absl::UnavailableError(absl::StrFormat(
        "Exceeds maximum queue size: %d requests wait for a step (--max-queue-size)", most)));
  }
  waiters_.push_back({control, std::move(then)});
  lock.Release();
  ScheduleStep();
}

void StepGate::Leave() {
  {
    const absl::MutexLock lock(mutex_);
    ++free_;
  }
  ScheduleStep();
}

void StepGate::Step(StepContext& /*context*/) {
  Callback then;
  {
    const absl::MutexLock lock(mutex_);
    if (free_ > 0 && !waiters_.empty()) {
      --free_;
      then = std::move(waiters_.front().then);
      waiters_.pop_front();
    }
  }
  ScheduleStep();
  if (then) then(absl::OkStatus());
}

void StepGate::Expire(Clock::time_point /*now*/, const absl::Status& reason) {
  std::vector<std::pair<Callback, absl::Status>> ended;
  {
    const absl::MutexLock lock(mutex_);
    for (Waiter& waiter : waiters_) {
      const absl::Status status = reason.ok() ? waiter.control.Check() : reason;
      if (!status.ok()) ended.emplace_back(std::exchange(waiter.then, nullptr), status);
    }
    std::erase_if(waiters_, [](const Waiter& waiter) { return !waiter.then; });
  }
  for (const auto& [then, status] : ended) then(status);
}

void StepGate::ScheduleStep() {
  constexpr std::chrono::milliseconds kIdleStepTime{100};
  absl::ReleasableMutexLock lock(mutex_);
  if (waiters_.empty()) return;
  const Clock::time_point when = free_ > 0 ? Clock::now() : Clock::now() + kIdleStepTime;
  lock.Release();
  scheduler_.Schedule(shared_from_this(), when, 0);
}

}  // namespace onnxd
