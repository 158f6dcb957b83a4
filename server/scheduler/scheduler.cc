#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <ctime>

#include "absl/time/time.h"
#include "server/scheduler/thread_grant.h"

namespace onnxd {
namespace {

constexpr absl::Duration kWatchTick = absl::Milliseconds(10);
// The watcher keeps ticking this long after the last step, so steady traffic need not wake it.
constexpr int kIdleTicks = 50;
// With more workers than CPUs, further steps of a Runnable that fills the CPUs would only add
// arenas and spoil its batching. So they start at this interval, which still gets past a run that
// is stuck.
constexpr std::chrono::milliseconds kCrowdedStartInterval(100);

// Unlike the wall clock, this does not count the time that other processes take.
double ThreadCpuSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

absl::Status Stopping() { return absl::UnavailableError("the server is stopping"); }

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options, int capacity)
    : options_(options),
      capacity_(capacity),
      step_starts_(options.threads, Clock::time_point::max()) {
  for (int i = 0; i < options.threads; ++i) threads_.emplace_back(&Scheduler::Work, this, i);
  threads_.emplace_back(&Scheduler::Watch, this);
}

Scheduler::~Scheduler() {
  Abort();
  for (std::thread& thread : threads_) thread.join();
}

void Scheduler::Schedule(std::shared_ptr<Runnable> runnable, Clock::time_point when,
                         double cost_seconds) {
  const Clock::time_point now = Clock::now();
  absl::ReleasableMutexLock lock(mutex_);
  if (aborted_) {
    lock.Release();
    runnable->Expire(now, Stopping());
    return;
  }
  Runnable* const key = runnable.get();
  Active& active = active_[key];
  if (active.runnable == nullptr) active.runnable = std::move(runnable);
  active.cost_seconds = cost_seconds;
  if (active.arrival || (active.due && *active.due <= when)) return;
  if (when <= now) {
    MakeReady(active);
  } else {
    if (active.due) delayed_.erase({*active.due, key});
    active.due = when;
    delayed_.emplace(when, key);
  }
  if (std::exchange(idle_ticks_left_, kIdleTicks) == 0) watch_needed_.Signal();
  lock.Release();
  step_scheduled_.Signal();
}

bool Scheduler::HasIdleWorker() const {
  return !aborted_.load(std::memory_order_relaxed) &&
         ready_count_.load(std::memory_order_relaxed) == 0 && RunsInProgress() < options_.threads;
}

void Scheduler::AddBusyTime(Clock::duration time) {
  busy_ticks_.fetch_add(time.count(), std::memory_order_relaxed);
}

double Scheduler::BusySeconds() const {
  return std::chrono::duration<double>(Clock::duration(busy_ticks_.load())).count();
}

bool Scheduler::HasWaitingStep() const {
  const absl::MutexLock lock(mutex_);
  return !ready_.empty() || (!delayed_.empty() && delayed_.begin()->first <= Clock::now());
}

bool Scheduler::HasStepOlderThan(Clock::time_point time) const {
  const absl::MutexLock lock(mutex_);
  return std::ranges::any_of(step_starts_, [&](Clock::time_point start) { return start < time; });
}

void Scheduler::Abort() {
  std::vector<std::shared_ptr<Runnable>> runnables;
  {
    const absl::MutexLock lock(mutex_);
    aborted_ = true;
    runnables = ActiveRunnables();
    step_scheduled_.SignalAll();
    watch_needed_.SignalAll();
  }
  for (const auto& runnable : runnables) runnable->Expire(Clock::now(), Stopping());
}

void Scheduler::MakeReady(Active& active) {
  Runnable& runnable = *active.runnable;
  if (active.due) delayed_.erase({*active.due, &runnable});
  active.due.reset();
  active.crowded = false;
  active.arrival = ++arrivals_;
  runnable.thread_seconds_ = std::max(runnable.thread_seconds_, virtual_time_);
  ready_.emplace(runnable.thread_seconds_, *active.arrival, &runnable);
  ready_count_.store(static_cast<int>(ready_.size()), std::memory_order_relaxed);
}

std::vector<std::shared_ptr<Runnable>> Scheduler::ActiveRunnables() const {
  std::vector<std::shared_ptr<Runnable>> runnables;
  runnables.reserve(active_.size());
  for (const auto& [key, active] : active_) runnables.push_back(active.runnable);
  return runnables;
}

std::shared_ptr<Runnable> Scheduler::BeginStep(int worker, double& charged_seconds) {
  const absl::MutexLock lock(mutex_);
  while (!aborted_) {
    const Clock::time_point now = Clock::now();
    while (!delayed_.empty() && delayed_.begin()->first <= now) {
      MakeReady(active_.at(delayed_.begin()->second));
    }
    if (ready_.empty()) {
      const absl::Duration wait = delayed_.empty()
                                      ? absl::InfiniteDuration()
                                      : absl::FromChrono(delayed_.begin()->first - now);
      step_scheduled_.WaitWithTimeout(&mutex_, wait);
      continue;
    }
    Runnable& runnable = *std::get<Runnable*>(ready_.extract(ready_.begin()).value());
    ready_count_.store(static_cast<int>(ready_.size()), std::memory_order_relaxed);
    Active& active = active_.at(&runnable);
    active.arrival.reset();
    if (active.steps_in_progress >= capacity_ && now < active.last_start + kCrowdedStartInterval) {
      active.crowded = true;
      active.due = active.last_start + kCrowdedStartInterval;
      delayed_.emplace(*active.due, &runnable);
      continue;
    }
    // This may have been the only worker that was waiting for the delayed steps.
    if (!ready_.empty() || !delayed_.empty()) step_scheduled_.Signal();
    active.last_start = now;
    ++active.steps_in_progress;
    step_starts_[worker] = now;
    virtual_time_ = std::max(virtual_time_, runnable.thread_seconds_);
    // Charged in advance, so that the other workers' choices take this step into account.
    charged_seconds = active.cost_seconds;
    runnable.thread_seconds_ += charged_seconds;
    return active.runnable;
  }
  return nullptr;
}

void Scheduler::EndStep(int worker, Runnable& runnable, double uncharged_seconds) {
  const absl::MutexLock lock(mutex_);
  step_starts_[worker] = Clock::time_point::max();
  Active& active = active_.at(&runnable);
  const double before = runnable.thread_seconds_;
  runnable.thread_seconds_ += uncharged_seconds;
  if (active.arrival) {
    auto node = ready_.extract({before, *active.arrival, &runnable});
    std::get<double>(node.value()) = runnable.thread_seconds_;
    ready_.insert(std::move(node));
  }
  if (active.crowded) MakeReady(active);
  // A model is not penalized later for thread time that no other model wanted.
  if (active_.size() == 1) virtual_time_ = std::max(virtual_time_, runnable.thread_seconds_);
  if (--active.steps_in_progress == 0 && !active.arrival && !active.due) active_.erase(&runnable);
}

void Scheduler::Work(int worker) {
  double charged_seconds = 0;
  // The last reference to an unloaded model may be this one, so it is dropped outside the lock.
  while (const std::shared_ptr<Runnable> runnable = BeginStep(worker, charged_seconds)) {
    StepContext context(*this);
    const double start = ThreadCpuSeconds();
    runnable->Step(context);
    const double used = ThreadCpuSeconds() - start + context.other_threads_seconds();
    EndStep(worker, *runnable, used - charged_seconds);
  }
}

void Scheduler::Watch() {
  while (true) {
    std::vector<std::shared_ptr<Runnable>> runnables;
    {
      const absl::MutexLock lock(mutex_);
      while (idle_ticks_left_ == 0 && !aborted_) watch_needed_.Wait(&mutex_);
      if (aborted_) return;
      watch_needed_.WaitWithTimeout(&mutex_, kWatchTick);
      if (active_.empty()) --idle_ticks_left_;
      runnables = ActiveRunnables();
    }
    for (const auto& runnable : runnables) runnable->Expire(Clock::now(), absl::OkStatus());
  }
}

int StepContext::idle_workers() const {
  return std::max(1, scheduler_.capacity_ - scheduler_.runs_.load());
}

double StepContext::RunWithThreads(double cost_seconds, int64_t waiting,
                                   absl::FunctionRef<void(int)> run) {
  const int pool = scheduler_.capacity_;
  // The step's own Runnable is among the ready ones if it has requests left.
  const int64_t others = std::max<int64_t>(scheduler_.ready_count_ - (waiting > 0 ? 1 : 0), 0);
  const int threads = ThreadsToGrant({.threads = pool,
                                      .runs = scheduler_.runs_++,
                                      .granted = scheduler_.granted_threads_,
                                      .waiting = waiting + others,
                                      .cost_seconds = cost_seconds});
  scheduler_.granted_threads_ += threads;
  const Scheduler::Clock::time_point start = Scheduler::Clock::now();
  const double cpu_start = ThreadCpuSeconds();
  run(threads);
  const double cpu_seconds = ThreadCpuSeconds() - cpu_start;
  scheduler_.AddBusyTime(Scheduler::Clock::now() - start);
  scheduler_.granted_threads_ -= threads;
  // A grant is a ceiling: the run's other threads leave it when more runs arrive.
  const int kept = std::clamp(pool / scheduler_.runs_--, 1, threads);
  other_threads_seconds_ += cpu_seconds * (kept - 1);
  return cpu_seconds;
}

}  // namespace onnxd
