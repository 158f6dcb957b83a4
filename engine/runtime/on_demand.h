#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "engine/graph/run_context.h"

namespace onnxd {

// A value that is slow to make, and is made when a run first needs it. That happens on a thread of
// its own, so each run stops waiting at its own deadline and the work still serves the next. A
// failure is not kept: the next run tries again. Thread-safe.
template <typename T>
class OnDemand {
 public:
  // The function that makes the value. It must not throw. Calls never overlap. The control is
  // cancelled when this object is destroyed.
  using Make = std::function<absl::StatusOr<std::shared_ptr<const T>>(const RunControl&)>;

  explicit OnDemand(Make make) : make_(std::move(make)) {}
  // The future's destructor then waits for the thread.
  ~OnDemand() { destroyed_ = true; }

  // The value lives as long as this object.
  absl::StatusOr<std::shared_ptr<const T>> Get(const RunControl& control) {
    const Attempt attempt = CurrentAttempt();
    while (attempt.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      RETURN_IF_ERROR(control.Check());
    }
    return attempt.get();
  }

 private:
  using Attempt = std::shared_future<absl::StatusOr<std::shared_ptr<const T>>>;

  Attempt CurrentAttempt() {
    const absl::MutexLock lock(mutex_);
    if (!attempt_.valid() ||
        (attempt_.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
         !attempt_.get().ok())) {
      attempt_ = std::async(std::launch::async, make_, RunControl{.cancelled = &destroyed_});
    }
    return attempt_;
  }

  const Make make_;
  std::atomic<bool> destroyed_ = false;
  absl::Mutex mutex_;
  Attempt attempt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
