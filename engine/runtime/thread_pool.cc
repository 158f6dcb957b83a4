#include "engine/runtime/thread_pool.h"

#include <hwy/cache_control.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "engine/base/resources.h"
#include "engine/graph/run_context.h"

namespace onnxd {
namespace {

using Body = absl::FunctionRef<void(int64_t, int)>;

// Nodes follow each other within microseconds, and waking a thread takes tens of them. So a helper
// stays with its run through gaps of this length.
constexpr std::chrono::microseconds kHelperPatience(300);
constexpr int kSpinsBetweenChecks = 64;

struct Budget {
  int threads = 1;
  std::atomic<int> runs{0};

  int HelpersPerRun() const {
    return threads / std::max(1, runs.load(std::memory_order_relaxed)) - 1;
  }
};

// Where one run posts its tasks. Tasks have ticket numbers that only grow, so a helper that comes
// late can never take a task of a call that has ended, and the run never waits for it to arrive.
class Board {
 public:
  explicit Board(std::shared_ptr<const Budget> budget)
      : budget_(std::move(budget)), seats_(budget_->threads) {}

  void Post(int64_t tasks, const Body& body) {
    body_ = &body;
    first_ticket_ = end_.load(std::memory_order_relaxed);
    end_.store(first_ticket_ + tasks, std::memory_order_release);
  }

  // True if the seat was free, in which case a helper must be sent to it.
  bool TakeSeat(int worker) {
    return !seats_[worker].load(std::memory_order_relaxed) && !seats_[worker].exchange(true);
  }

  void Finish() {
    Work(0);
    const int64_t end = end_.load(std::memory_order_relaxed);
    for (int spins = 1; done_.load(std::memory_order_acquire) != end; ++spins) {
      // A long wait means that the helper has lost its core.
      spins % 4096 == 0 ? std::this_thread::yield() : hwy::Pause();
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void Help(int worker) {
    // Orders this after the board's making for ThreadSanitizer, which cannot see into oneTBB.
    std::ignore = end_.load(std::memory_order_acquire);
    auto last_work = std::chrono::steady_clock::now();
    while (!closed_.load(std::memory_order_relaxed) && worker <= budget_->HelpersPerRun()) {
      bool worked = false;
      for (int spin = 0; spin < kSpinsBetweenChecks && !worked; ++spin) {
        worked = Work(worker);
        hwy::Pause();
      }
      const auto now = std::chrono::steady_clock::now();
      if (worked) last_work = now;
      if (now - last_work > kHelperPatience) break;
    }
    seats_[worker].store(false);
  }

  void Close() { closed_.store(true, std::memory_order_relaxed); }

 private:
  bool Work(int worker) {
    int64_t finished = 0;
    int64_t ticket = next_.load(std::memory_order_relaxed);
    while (ticket < end_.load(std::memory_order_acquire)) {
      if (!next_.compare_exchange_weak(ticket, ticket + 1, std::memory_order_relaxed)) continue;
      try {
        (*body_)(ticket - first_ticket_, worker);
      } catch (...) {  // std::bad_alloc, which the run turns into a status.
        const std::lock_guard lock(failure_mutex_);
        failure_ = std::current_exception();
      }
      ++finished;
      ticket = next_.load(std::memory_order_relaxed);
    }
    if (finished > 0) done_.fetch_add(finished, std::memory_order_release);
    return finished > 0;
  }

  const std::shared_ptr<const Budget> budget_;
  std::vector<std::atomic<bool>> seats_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;

  // The current call: written before `end_`, and stable until `done_` reaches it.
  alignas(64) const Body* body_ = nullptr;
  int64_t first_ticket_ = 0;
  std::atomic<int64_t> end_{0};
  std::atomic<int64_t> next_{0};
  std::atomic<bool> closed_{false};
  alignas(64) std::atomic<int64_t> done_{0};
};

}  // namespace

struct ThreadPool::Shared {
  std::shared_ptr<Budget> budget = std::make_shared<Budget>();
  // Holds the helpers alone. Runs stay outside it, so they never queue for one of its slots.
  tbb::task_arena helpers;
};

class ThreadPool::Team final : public Parallel {
 public:
  Team(Shared& pool, const RunControl& control) : pool_(pool), control_(control) {}
  ~Team() override {
    if (board_) board_->Close();
  }

  int workers() const override { return pool_.budget->threads; }
  bool Interrupted() const override { return !control_.Check().ok(); }

  void For(int64_t tasks, Body body) override {
    const int64_t helpers = std::min<int64_t>(pool_.budget->HelpersPerRun(), tasks - 1);
    if (helpers <= 0 || busy_) return Serial().For(tasks, body);
    if (!board_) board_ = std::make_shared<Board>(pool_.budget);
    busy_ = true;
    const absl::Cleanup idle = [this] { busy_ = false; };
    board_->Post(tasks, body);
    for (int worker = 1; worker <= helpers; ++worker) {
      if (!board_->TakeSeat(worker)) continue;
      pool_.helpers.enqueue([board = board_, worker] { board->Help(worker); });
    }
    board_->Finish();
  }

 private:
  Shared& pool_;
  const RunControl& control_;
  std::shared_ptr<Board> board_;
  bool busy_ = false;
};

ThreadPool::ThreadPool(int threads) : shared_(std::make_unique<Shared>()) {
  shared_->budget->threads = threads > 0 ? threads : AvailableCpus();
  if (this->threads() > 1) shared_->helpers.initialize(this->threads() - 1, 0);
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::threads() const { return shared_->budget->threads; }

void ThreadPool::Execute(const RunControl& control, absl::FunctionRef<void(Parallel&)> run) {
  ++shared_->budget->runs;
  const absl::Cleanup leave = [this] { --shared_->budget->runs; };
  Team team(*shared_, control);
  run(team);
}

}  // namespace onnxd
