// Retries large requests one at a time when the memory budget is short, so that they do not fail
// each other.
#pragma once

#include <atomic>
#include <chrono>

namespace onnxd {

class Scheduler;

// The state of a request whose run failed because memory was in use elsewhere. It is run again
// after a back-off. Such requests run one at a time in the whole process, as the budget is the
// process's, and other large requests hold back while any exists.
class MemoryWait {
 public:
  using Clock = std::chrono::steady_clock;

  // `model_waits` counts the waiting requests of this request's model, and must outlive this
  // object.
  explicit MemoryWait(std::atomic<int>& model_waits);
  MemoryWait(const MemoryWait&) = delete;
  MemoryWait& operator=(const MemoryWait&) = delete;
  ~MemoryWait();

  // Whether any request of any model waits for memory.
  static bool AnyInProcess();

  // Call after each failed run, the first included. False means that the request should fail.
  bool PlanRetry(Clock::duration run_time, const Scheduler& scheduler);

  // Whether the request may be retried now. If so, no other request may retry until the next
  // PlanRetry or the destructor.
  bool TryBeginRetry();

  Clock::time_point retry_time() const { return retry_time_; }
  // The last failure that counted toward giving up.
  Clock::time_point counted_failure() const { return counted_failure_; }

 private:
  void EndRetry();

  std::atomic<int>& model_waits_;
  const Clock::time_point first_failure_ = Clock::now();
  Clock::time_point counted_failure_ = Clock::time_point::min();
  int counted_failures_ = 0;
  Clock::duration backoff_{};
  Clock::time_point retry_time_;
  bool retrying_ = false;
};

}  // namespace onnxd
