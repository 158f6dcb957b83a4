#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "server/scheduler/scheduler_options.h"
#include "server/servables/graph/job.h"
#include "server/servables/graph/model_queue.h"

namespace onnxd {

// Runs jobs on a fixed number of threads. The next thread to come free serves the queue that has
// had the least thread time, so a flooded model cannot starve the others. Thread-safe.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);
  // Aborts, and waits for the threads.
  ~Scheduler();

  // Never waits. A job that takes microseconds runs on this thread, if a run may start now.
  void Submit(const std::shared_ptr<ModelQueue>& queue, Job job);

  // Runs a model that has no queue yet, in its turn, and waits for it.
  absl::StatusOr<std::vector<NamedValue>> RunTrial(const Model& model,
                                                   std::span<const NamedValue> inputs,
                                                   const RunOptions& options);

  // Ends all jobs, now and from now on, with UNAVAILABLE.
  void Abort();

  int64_t RunsInProgress() const;
  double BusySeconds() const;

 private:
  using Clock = RunControl::Clock;
  using Lock = std::unique_lock<std::mutex>;
  struct Run;

  // The threads' bodies. The watcher answers jobs that die while they wait, and stops runs that
  // nobody waits for.
  void Work();
  void Watch();

  // These need the lock. Refuse releases it for a while, and Execute returns without it.
  void Activate(const std::shared_ptr<ModelQueue>& queue);
  std::shared_ptr<ModelQueue> NextQueue(Clock::time_point now, Clock::time_point& wake);
  void Execute(Lock& lock, const std::shared_ptr<ModelQueue>& queue, Tickets tickets,
               bool on_caller);
  static void Refuse(Lock& lock, Tickets& refused);

  const SchedulerOptions options_;

  mutable std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable watch_needed_;
  // Those with waiting jobs, and some that had them lately.
  std::vector<std::shared_ptr<ModelQueue>> active_;
  std::vector<Run*> running_;
  // The service of the queue that was chosen last. A queue that was idle starts from here.
  double service_clock_ = 0;
  double busy_seconds_ = 0;
  int idle_ticks_left_ = 0;
  // Not OK after Abort.
  absl::Status aborted_;

  std::vector<std::thread> threads_;
};

}  // namespace onnxd
