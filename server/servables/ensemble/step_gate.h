// Enforces max_inflight_requests for one step of an ensemble.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "engine/graph/run_context.h"
#include "server/scheduler/scheduler.h"

namespace onnxd {

// Thread-safe. The scheduler must outlive the requests.
class StepGate final : public Runnable, public std::enable_shared_from_this<StepGate> {
 public:
  using Callback = std::function<void(const absl::Status&)>;

  StepGate(int64_t limit, Scheduler& scheduler) : scheduler_(scheduler), free_(limit) {}

  // Calls `then` at once or on a worker, in order of arrival. If it gets OK, call Leave afterwards.
  void Enter(const RunControl& control, Callback then);
  void Leave();

  void Step(StepContext& context) override;
  void Expire(Clock::time_point now, const absl::Status& reason) override;

 private:
  struct Waiter {
    RunControl control;
    Callback then;
  };

  // While requests wait, a step stays scheduled, since the scheduler calls Expire only then.
  void ScheduleStep() ABSL_LOCKS_EXCLUDED(mutex_);

  Scheduler& scheduler_;
  absl::Mutex mutex_;
  int64_t free_ ABSL_GUARDED_BY(mutex_);
  std::deque<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
