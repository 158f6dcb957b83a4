#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <future>

#include "absl/strings/str_format.h"
#include "server/servables/graph/batch.h"

namespace onnxd {
namespace {

constexpr std::chrono::milliseconds kWatchTick{10};
// The watcher stays up this long after the last job, so that steady traffic need not wake it.
constexpr int kIdleTicks = 50;
// A run on the caller's thread that proves longer than this starts again on a worker.
constexpr std::chrono::milliseconds kCallerAllowance{2};

double Seconds(std::chrono::duration<double> duration) { return duration.count(); }

// Unlike the wall clock, this does not count the time that other processes take.
double ThreadSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

}  // namespace

// The jobs that one thread runs together.
struct Scheduler::Run {
  explicit Run(Tickets taken) : tickets(std::move(taken)) {
    for (const auto& ticket : tickets) {
      jobs.push_back(&ticket->job);
      rows += ticket->rows;
      work += ticket->work;
    }
  }

  bool Abandoned() const {
    return std::ranges::none_of(jobs, [](const Job* job) { return job->control.Check().ok(); });
  }

  // Why a lone job's run was stopped, if it was; otherwise `failure`.
  absl::Status Explain(const absl::Status& failure, std::chrono::microseconds limit) const {
    if (!absl::IsCancelled(failure) && !absl::IsDeadlineExceeded(failure)) return failure;
    if (absl::Status own = jobs.front()->control.Check(); !own.ok()) return own;
    return absl::DeadlineExceededError(absl::StrFormat(
        "the run was stopped at the limit of %g s (--max-run-seconds)", Seconds(limit)));
  }

  Tickets tickets;
  std::vector<const Job*> jobs;
  int64_t rows = 0;
  double work = 0;
  std::atomic<bool> stop = false;
};

Scheduler::Scheduler(const SchedulerOptions& options) : options_(options) {
  for (int i = 0; i < options.threads; ++i) threads_.emplace_back(&Scheduler::Work, this);
  threads_.emplace_back(&Scheduler::Watch, this);
}

Scheduler::~Scheduler() {
  Abort();
  for (std::thread& thread : threads_) thread.join();
}

void Scheduler::Submit(const std::shared_ptr<ModelQueue>& queue, Job job) {
  std::unique_ptr<Ticket> ticket = queue->Admit(std::move(job));
  Tickets tickets;
  Lock lock(mutex_);
  if (!aborted_.ok()) {
    ticket->refusal = aborted_;
    tickets.push_back(std::move(ticket));
    Refuse(lock, tickets);
  } else if (active_.empty() && std::ssize(running_) < options_.threads &&
             queue->IsInstant(*ticket)) {
    tickets.push_back(std::move(ticket));
    Execute(lock, queue, std::move(tickets), /*on_caller=*/true);
  } else {
    queue->Push(std::move(ticket), tickets);
    Activate(queue);
    Refuse(lock, tickets);
    lock.unlock();
    work_ready_.notify_one();
  }
}

absl::StatusOr<std::vector<NamedValue>> Scheduler::RunTrial(const Model& model,
                                                            std::span<const NamedValue> inputs,
                                                            const RunOptions& options) {
  const auto result = std::make_shared<std::promise<JobResult>>();
  std::future<JobResult> future = result->get_future();
  Submit(std::make_shared<ModelQueue>(model, ServingConfig{}, SchedulerOptions{}),
         {.inputs = {inputs.begin(), inputs.end()},
          .outputs = options.outputs,
          .control = options.control,
          .done = [result](JobResult ended) { result->set_value(std::move(ended)); }});
  return future.get().outputs;
}

void Scheduler::Abort() {
  Lock lock(mutex_);
  aborted_ = absl::UnavailableError("the server is stopping");
  Tickets refused;
  for (const auto& queue : active_) queue->Sweep(Clock::now(), aborted_, refused);
  for (Run* run : running_) run->stop = true;
  work_ready_.notify_all();
  watch_needed_.notify_all();
  Refuse(lock, refused);
}

int64_t Scheduler::RunsInProgress() const {
  const Lock lock(mutex_);
  return std::ssize(running_);
}

double Scheduler::BusySeconds() const {
  const Lock lock(mutex_);
  return busy_seconds_;
}

void Scheduler::Activate(const std::shared_ptr<ModelQueue>& queue) {
  if (std::ranges::find(active_, queue) == active_.end()) {
    queue->service() = std::max(queue->service(), service_clock_);
    active_.push_back(queue);
  }
  if (std::exchange(idle_ticks_left_, kIdleTicks) == 0) watch_needed_.notify_one();
}

std::shared_ptr<ModelQueue> Scheduler::NextQueue(Clock::time_point now, Clock::time_point& wake) {
  std::erase_if(active_, [](const auto& queue) { return queue->empty(); });
  std::shared_ptr<ModelQueue> next;
  if (std::ssize(running_) >= options_.threads) return next;
  for (const auto& queue : active_) {
    if (const Clock::time_point ready = queue->ReadyTime(); ready > now) {
      wake = std::min(wake, ready);
    } else if (next == nullptr || queue->service() < next->service()) {
      next = queue;
    }
  }
  return next;
}

void Scheduler::Work() {
  Lock lock(mutex_);
  while (aborted_.ok()) {
    const Clock::time_point now = Clock::now();
    Clock::time_point wake = now + std::chrono::hours(1);
    const std::shared_ptr<ModelQueue> queue = NextQueue(now, wake);
    if (queue == nullptr) {
      work_ready_.wait_until(lock, wake);
      continue;
    }
    service_clock_ = std::max(service_clock_, queue->service());
    Tickets refused;
    Tickets tickets = queue->Take(now, options_.threads - std::ssize(running_), refused);
    if (queue->empty()) std::erase(active_, queue);
    if (!active_.empty()) work_ready_.notify_one();
    if (!refused.empty()) {
      // The dead are answered first, and meanwhile the living keep their places.
      for (auto& ticket : tickets) queue->Return(std::move(ticket));
      Activate(queue);
      Refuse(lock, refused);
    } else {
      Execute(lock, queue, std::move(tickets), /*on_caller=*/false);
      lock.lock();
    }
  }
}

void Scheduler::Execute(Lock& lock, const std::shared_ptr<ModelQueue>& queue, Tickets tickets,
                        bool on_caller) {
  Run run(std::move(tickets));
  const int64_t count = std::ssize(run.jobs);
  // Charged in advance, so that the other threads' choices take this run into account.
  const double estimate = queue->costs().Estimate(count, run.work);
  queue->service() += estimate;
  running_.push_back(&run);
  lock.unlock();

  const Clock::time_point start = Clock::now();
  const RunControl control{
      DeadlineAfter(start, on_caller ? kCallerAllowance : options_.max_run_time), &run.stop};
  const double thread_start = on_caller ? 0 : ThreadSeconds();
  ComputeTimes times;
  auto outputs = RunBatch(queue->model(), run.jobs, control, times);
  const double elapsed = Seconds(Clock::now() - start);
  const double used = on_caller ? elapsed : ThreadSeconds() - thread_start;

  lock.lock();
  std::erase(running_, &run);
  busy_seconds_ += elapsed;
  queue->service() += used - estimate;
  const bool cut_short = on_caller && absl::IsDeadlineExceeded(outputs.status());
  if (outputs.ok() || cut_short) queue->costs().Record(count, run.work, used);
  // Which job is at fault shows when each runs alone.
  const bool again = aborted_.ok() && !outputs.ok() && (count > 1 || cut_short);
  if (again) {
    for (auto& ticket : run.tickets) {
      ticket->mergeable = false;
      queue->Return(std::move(ticket));
    }
    Activate(queue);
  } else if (!outputs.ok()) {
    outputs = aborted_.ok() ? run.Explain(outputs.status(), options_.max_run_time) : aborted_;
  }
  if (on_caller && !active_.empty()) work_ready_.notify_one();
  lock.unlock();
  if (again) return;

  if (outputs.ok()) queue->stats().RecordRun(run.rows, times);
  for (int64_t i = 0; i < count; ++i) {
    Ticket& ticket = *run.tickets[i];
    using Outputs = decltype(JobResult::outputs);
    ticket.job.done({outputs.ok() ? Outputs(std::move((*outputs)[i])) : Outputs(outputs.status()),
                     ticket.rows, start - ticket.arrival, times});
  }
}

void Scheduler::Refuse(Lock& lock, Tickets& refused) {
  if (refused.empty()) return;
  lock.unlock();
  for (const auto& ticket : refused) ticket->job.done({.outputs = ticket->refusal});
  refused.clear();
  lock.lock();
}

void Scheduler::Watch() {
  Lock lock(mutex_);
  while (aborted_.ok()) {
    if (idle_ticks_left_ == 0) {
      watch_needed_.wait(lock);
      continue;
    }
    watch_needed_.wait_for(lock, kWatchTick);
    for (Run* run : running_) {
      if (run->Abandoned()) run->stop = true;
    }
    Tickets refused;
    for (const auto& queue : active_) queue->Sweep(Clock::now(), aborted_, refused);
    if (active_.empty() && running_.empty()) --idle_ticks_left_;
    // What is now first in a queue may be ready sooner.
    if (!refused.empty()) work_ready_.notify_one();
    Refuse(lock, refused);
  }
}

}  // namespace onnxd
