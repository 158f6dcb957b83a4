#include "engine/runtime/thread_pool.h"

#include <hwy/cache_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "engine/base/resources.h"
#include "engine/graph/run_context.h"
#include "engine/runtime/thread_grant.h"

namespace onnxd {
namespace {

using Body = absl::FunctionRef<void(int64_t, int)>;

// Nodes follow each other within microseconds, and waking a thread takes tens of them. So a worker
// stays with its run, spinning, through gaps of this length.
constexpr std::chrono::microseconds kWorkerIdleTimeout(300);
constexpr int kSpinsBetweenChecks = 64;

// Counts the pool's threads that are in use. The counters do not synchronize any other memory.
class ThreadBudget {
 public:
  explicit ThreadBudget(int capacity) : capacity_(capacity) {}

  int capacity() const { return capacity_; }

  // Returns the grant. The run's own thread counts as busy even if that exceeds the capacity.
  int StartRun(int wanted) {
    const int grant = ThreadGrant(wanted, ++runs_, capacity_);
    granted_ += grant;
    ++busy_;
    return grant;
  }
  void EndRun(int grant) {
    --busy_;
    granted_ -= grant;
    --runs_;
  }

  int LimitOf(int grant) const { return ThreadLimit(grant, granted_, capacity_); }
  bool HasIdleThread() const { return busy_ < capacity_; }

  // False if every thread is busy.
  bool AddWorker() {
    for (int busy = busy_; busy < capacity_;) {
      if (busy_.compare_exchange_weak(busy, busy + 1)) return true;
    }
    return false;
  }
  void RemoveWorker() { --busy_; }
  bool IsOversubscribed() const { return busy_ > capacity_; }

 private:
  const int capacity_;
  std::atomic<int> runs_{0};
  // The sum of the runs' grants.
  std::atomic<int> granted_{0};
  // The busy threads: the runs' own threads and their workers.
  std::atomic<int> busy_{0};
};

// Where one run posts its tasks. A worker reads a call's description only after it has claimed one
// of its tasks, so the run never has to wait for a worker that arrives late.
class TaskQueue {
 public:
  TaskQueue(std::shared_ptr<ThreadBudget> budget, int grant)
      : budget_(std::move(budget)), grant_(grant), slots_(grant) {
    published_.store(true, std::memory_order_release);
  }

  void Post(int64_t tasks, const Body& body) {
    body_ = &body;
    tasks_ = tasks;
    done_.store(0, std::memory_order_relaxed);
    unclaimed_.store(tasks, std::memory_order_release);
  }

  // Claims a worker slot, and a thread of the budget for it. On true, the caller must enqueue a
  // worker. Only the run's own thread calls this.
  bool ClaimSlot(int worker) {
    if (slots_[worker].load(std::memory_order_acquire) || !budget_->AddWorker()) return false;
    slots_[worker] = true;
    return true;
  }

  // Works on the posted tasks, and waits for those that workers have claimed.
  void Finish() {
    RunTasks(0);
    for (int spins = 1; done_.load(std::memory_order_acquire) != tasks_; ++spins) {
      // A long wait may mean that a worker has lost its core.
      spins % 4096 == 0 ? std::this_thread::yield() : hwy::Pause();
    }
    if (!failure_) return;
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  // A worker's main loop while it holds its slot.
  void Serve(int worker) {
    // Orders this after the queue's construction for ThreadSanitizer, which cannot see into oneTBB.
    std::ignore = published_.load(std::memory_order_acquire);
    auto last_work = std::chrono::steady_clock::now();
    while (slots_[worker] && worker < budget_->LimitOf(grant_) && !budget_->IsOversubscribed()) {
      bool worked = false;
      for (int spin = 0; spin < kSpinsBetweenChecks && !worked; ++spin) {
        worked = RunTasks(worker);
        hwy::Pause();
      }
      const auto now = std::chrono::steady_clock::now();
      if (worked) last_work = now;
      if (now - last_work > kWorkerIdleTimeout) break;
    }
    ReleaseSlot(worker);
  }

  // Dismisses the workers. Their threads count as idle at once, so the next run can claim them.
  void Close() {
    for (int worker = 1; worker < grant_; ++worker) ReleaseSlot(worker);
  }

 private:
  void ReleaseSlot(int worker) {
    if (slots_[worker].exchange(false)) budget_->RemoveWorker();
  }

  // Runs unclaimed tasks, and returns true if there were any. A claim is one subtraction, which
  // never has to be retried however many workers compete. Those who come too late only drive the
  // count below zero.
  bool RunTasks(int worker) {
    int64_t finished = 0;
    while (unclaimed_.load(std::memory_order_relaxed) > 0) {
      const int64_t left = unclaimed_.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      try {
        (*body_)(tasks_ - left, worker);
      } catch (...) {  // std::bad_alloc, which the run turns into a status.
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++finished;
    }
    if (finished > 0) done_.fetch_add(finished, std::memory_order_release);
    return finished > 0;
  }

  const std::shared_ptr<ThreadBudget> budget_;
  const int grant_;
  // By worker number; true while a worker holds the slot. Slot 0 is the run's own thread.
  std::vector<std::atomic<bool>> slots_;
  std::atomic<bool> published_;
  // The task that sets `failed_` first writes `failure_`.
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;

  // The current call: written before `unclaimed_`, and stable until `done_` reaches `tasks_`.
  alignas(64) const Body* body_ = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> done_{0};
};

}  // namespace

struct ThreadPool::Shared {
  int threads;
  std::shared_ptr<ThreadBudget> budget;
  // The arena holds only the workers. The runs' own threads stay outside it, so they never queue
  // for an arena slot.
  tbb::task_arena workers;
};

// The threads of one run.
class ThreadPool::ThreadGroup final : public Parallel {
 public:
  ThreadGroup(Shared& pool, const RunControl& control, int threads)
      : pool_(pool), control_(control), grant_(pool.budget->StartRun(threads)) {}
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;
  ~ThreadGroup() override {
    if (queue_) queue_->Close();
    pool_.budget->EndRun(grant_);
  }

  int workers() const override { return grant_; }
  bool Interrupted() const override { return control_.Interrupted(); }

  void For(int64_t tasks, Body body) override {
    const int64_t threads = std::min<int64_t>(pool_.budget->LimitOf(grant_), tasks);
    if (threads <= 1 || in_call_ || (!queue_ && !pool_.budget->HasIdleThread())) {
      return Serial().For(tasks, body);
    }
    if (!queue_) queue_ = std::make_shared<TaskQueue>(pool_.budget, grant_);
    in_call_ = true;
    const absl::Cleanup end_call = [this] { in_call_ = false; };
    queue_->Post(tasks, body);
    AddWorkers(threads);
    queue_->Finish();
  }

 private:
  // Enqueuing only pushes a task: oneTBB's sleeping threads then wake each other, as a tree.
  void AddWorkers(int64_t threads) {
    for (int worker = 1; worker < threads && pool_.budget->HasIdleThread(); ++worker) {
      if (!queue_->ClaimSlot(worker)) continue;
      try {
        pool_.workers.enqueue([queue = queue_, worker] { queue->Serve(worker); });
      } catch (const std::bad_alloc&) {
        return;  // Posted tasks must be finished, and that needs no worker.
      }
    }
  }

  Shared& pool_;
  const RunControl& control_;
  const int grant_;
  std::shared_ptr<TaskQueue> queue_;
  bool in_call_ = false;
};

ThreadPool::ThreadPool(int threads) : ThreadPool(threads, tbb::info::default_concurrency()) {}

ThreadPool::ThreadPool(int threads, int cpus) : shared_(std::make_unique<Shared>()) {
  shared_->threads = threads > 0 ? threads : AvailableCpus();
  shared_->budget = std::make_shared<ThreadBudget>(std::clamp(cpus, 1, shared_->threads));
  if (capacity() > 1) shared_->workers.initialize(capacity() - 1, 0);
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::threads() const { return shared_->threads; }
int ThreadPool::capacity() const { return shared_->budget->capacity(); }

void ThreadPool::Execute(const RunControl& control, int threads,
                         absl::FunctionRef<void(Parallel&)> run) {
  ThreadGroup group(*shared_, control, threads);
  run(group);
}

void ThreadPool::Execute(const RunControl& control, absl::FunctionRef<void(Parallel&)> run) {
  Execute(control, 0, run);
}

}  // namespace onnxd
