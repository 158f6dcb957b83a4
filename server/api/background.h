// Work that blocks for a long time, such as loading a model, kept off the network's threads.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace onnxd {

// Thread-safe. Run and RunShared drop their arguments and return UNAVAILABLE beyond the limits of
// 64 threads and 1024 waiters.
class Background {
 public:
  using Clock = std::chrono::steady_clock;

  // Waits for every task.
  ~Background();

  // Runs `task` on a new thread.
  absl::Status Run(std::function<void()> task);

  // Calls `then` after a run of `task` that starts after this call. Calls with the same key share
  // runs. With a deadline, the first Tick after it calls `then` if the run has not ended. Deadlines
  // must come in rising order.
  absl::Status RunShared(const std::string& key, std::function<void()> task,
                         std::function<void()> then,
                         std::optional<Clock::time_point> deadline = {});

  void Tick(Clock::time_point now);

 private:
  // A waiting callback, emptied once it has been called. Guarded by mutex_.
  using Waiter = std::shared_ptr<std::function<void()>>;

  absl::Status StartThread(std::function<void()> task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ServeWaiters(const std::string& key, const std::function<void()>& task);
  void CallOnce(const Waiter& waiter);
  bool IsIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return threads_ == 0; }

  absl::Mutex mutex_;
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
  // The waiters by key. A key is present for as long as a thread serves it.
  std::map<std::string, std::vector<Waiter>> waiters_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<Clock::time_point, Waiter>> deadlines_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
