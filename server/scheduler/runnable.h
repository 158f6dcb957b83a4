// What the scheduler knows of a model: something that does its work one step at a time.
#pragma once

#include <chrono>

#include "absl/status/status.h"

namespace onnxd {

class StepContext;

// A Runnable owns its request queue and that queue's lock. The scheduler holds no lock while it
// calls these methods.
class Runnable {
 public:
  using Clock = std::chrono::steady_clock;

  virtual ~Runnable() = default;

  // Does one unit of work, such as a batch, on a worker thread. To get another step, call
  // Scheduler::Schedule again: before the work, if other workers may take steps meanwhile. A step
  // may come when there is nothing to do.
  virtual void Step(StepContext& context) = 0;

  // Fails cancelled and expired requests, and stops runs that no client is waiting for. If `reason`
  // is not OK, fails and stops all of them, and no more steps follow. Called every 10 ms while a
  // step is scheduled or in progress.
  virtual void Expire(Clock::time_point now, const absl::Status& reason) = 0;

 private:
  friend class Scheduler;

  // The thread time that this Runnable has used. Guarded by the scheduler's mutex.
  double thread_seconds_ = 0;
};

}  // namespace onnxd
