// The worker threads, and the choice of which model a free worker serves next.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/scheduler/runnable.h"
#include "server/scheduler/scheduler_options.h"

namespace onnxd {

// Runs steps on a fixed number of workers. A free worker serves the Runnable that has had the least
// thread time, so a flooded model cannot starve the others. Thread-safe.
class Scheduler {
 public:
  using Clock = Runnable::Clock;

  // `capacity` is ThreadPool::capacity(): how many of the threads have a CPU to run on. Only those
  // count as idle, or are granted to runs.
  Scheduler(const SchedulerOptions& options, int capacity);
  // Aborts, and waits for the threads.
  ~Scheduler();

  const SchedulerOptions& options() const { return options_; }

  // Asks for one Step, no sooner than `when`. A Runnable has at most one step scheduled, so if this
  // is called twice the earlier time wins. `cost_seconds` is the expected duration, or 0 if
  // unknown. After Abort this calls Expire instead, so the caller must not hold the lock that
  // Expire takes.
  void Schedule(std::shared_ptr<Runnable> runnable, Clock::time_point when, double cost_seconds);

  // Whether a worker is idle and no step waits for one. A run of microseconds may then go on the
  // caller's thread without jumping the queue. Takes no lock.
  bool HasIdleWorker() const;
  // Whether a step is ready, and every worker has a run. Takes no lock.
  bool HasBacklog() const { return ready_count_ > 0 && RunsInProgress() >= options_.threads; }
  // Adds the time of a run on the caller's thread to BusySeconds.
  void AddBusyTime(Clock::duration time);

  // Whether a step is due and no worker has taken it yet.
  bool HasWaitingStep() const;

  // Whether a step that began before `time` is still in progress.
  bool HasStepOlderThan(Clock::time_point time) const;

  // Fails all current and future work with UNAVAILABLE.
  void Abort();

  int64_t RunsInProgress() const { return runs_.load(std::memory_order_relaxed); }
  double BusySeconds() const;

 private:
  friend class StepContext;

  // A Runnable that has a step scheduled or in progress.
  struct Active {
    std::shared_ptr<Runnable> runnable;
    int steps_in_progress = 0;
    double cost_seconds = 0;
    // At most one is set: its key in `delayed_`, or its place in the order of arrival in `ready_`.
    std::optional<Clock::time_point> due;
    std::optional<uint64_t> arrival;
    Clock::time_point last_start;
    // True if it is in `delayed_` only because its own steps fill the CPUs.
    bool crowded = false;
  };

  // The threads' main loops.
  void Work(int worker);
  void Watch();

  // Waits for a step that is ready, and marks it as in progress. Null after Abort.
  std::shared_ptr<Runnable> BeginStep(int worker, double& charged_seconds);
  void EndStep(int worker, Runnable& runnable, double uncharged_seconds);

  void MakeReady(Active& active) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<std::shared_ptr<Runnable>> ActiveRunnables() const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const SchedulerOptions options_;
  const int capacity_;

  // Held for a few set operations at a time, and never while a queue is read.
  mutable absl::Mutex mutex_;
  absl::CondVar step_scheduled_;
  absl::CondVar watch_needed_;
  absl::flat_hash_map<Runnable*, Active> active_ ABSL_GUARDED_BY(mutex_);
  // The Runnables with a step ready, ordered by thread time and then by arrival.
  std::set<std::tuple<double, uint64_t, Runnable*>> ready_ ABSL_GUARDED_BY(mutex_);
  std::set<std::pair<Clock::time_point, Runnable*>> delayed_ ABSL_GUARDED_BY(mutex_);
  // When each worker's step began; time_point::max() for an idle worker.
  std::vector<Clock::time_point> step_starts_ ABSL_GUARDED_BY(mutex_);
  // The thread time of the Runnable that was chosen last. A Runnable that was idle resumes from
  // this value, so that it cannot accumulate credit while idle.
  double virtual_time_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;
  int idle_ticks_left_ ABSL_GUARDED_BY(mutex_) = 0;

  // Written under the mutex, and read without it.
  std::atomic<bool> aborted_ = false;
  std::atomic<int> ready_count_ = 0;

  std::atomic<int> runs_ = 0;
  std::atomic<int> granted_threads_ = 0;
  // On a cache line of its own, since every inline run writes it and reads the members above.
  alignas(64) std::atomic<Clock::rep> busy_ticks_ = 0;

  std::vector<std::thread> threads_;
};

// A step's access to the threads.
class StepContext {
 public:
  explicit StepContext(Scheduler& scheduler) : scheduler_(scheduler) {}

  // The workers that have no run, this one included.
  int idle_workers() const;

  // Calls `run` with the value for RunOptions::threads, and returns the CPU seconds that it took on
  // this thread. Send replies afterwards, so that a client's next request finds the threads free.
  // `cost_seconds` is as for Schedule, and `waiting` counts the requests left in the step's queue.
  double RunWithThreads(double cost_seconds, int64_t waiting,
                        absl::FunctionRef<void(int threads)> run);

  // The thread time that the step's runs took beyond this thread's own.
  double other_threads_seconds() const { return other_threads_seconds_; }

 private:
  Scheduler& scheduler_;
  double other_threads_seconds_ = 0;
};

}  // namespace onnxd
