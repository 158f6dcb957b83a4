#include "engine/kernels/common/tasks.h"

#include <algorithm>
#include <atomic>

#include "absl/container/fixed_array.h"
#include "engine/base/memory.h"

namespace onnxd::simd {
namespace {

struct alignas(kAlignment) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

// One worker of a team, which keeps its tasks to itself but still hears of an interruption.
class LoneWorker final : public Parallel {
 public:
  explicit LoneWorker(const Parallel& team) : team_(team) {}

  int workers() const override { return 1; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    Serial().For(tasks, body);
  }
  bool Interrupted() const override { return team_.Interrupted(); }

 private:
  const Parallel& team_;
};

}  // namespace

void ForShares(Parallel& parallel, int64_t count, int64_t grain,
               absl::FunctionRef<void(int64_t, int64_t, int)> body) {
  grain = std::max<int64_t>(grain, 1);
  const int64_t sharers = std::min<int64_t>(parallel.workers(), count / grain);
  if (sharers <= 1) {
    if (count > 0) body(0, count, 0);
    return;
  }
  absl::FixedArray<Share, 64> shares(sharers);
  for (int64_t i = 0; i < sharers; ++i) {
    shares[i].next.store(count * i / sharers, std::memory_order_relaxed);
    shares[i].end = count * (i + 1) / sharers;
  }
  parallel.For(sharers, [&](int64_t, int worker) {
    for (int64_t i = 0; i < sharers; ++i) {
      Share& share = shares[(worker + i) % sharers];
      int64_t begin = share.next.load(std::memory_order_relaxed);
      while (begin < share.end) {
        const int64_t left = share.end - begin;
        const int64_t end = left < 2 * grain ? share.end : begin + left / 2;
        if (!share.next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
        body(begin, end, worker);
        begin = end;
      }
    }
  });
}

void RunParts(Parallel& parallel, int64_t parts, bool one_per_worker, std::byte* scratch,
              int64_t bytes, absl::FunctionRef<void(int64_t, std::byte*, Parallel&)> body) {
  const auto run = [&](int64_t begin, int64_t end, int worker, Parallel& within) {
    for (int64_t part = begin; part < end && !parallel.Interrupted(); ++part) {
      body(part, scratch + worker * bytes, within);
    }
  };
  if (!one_per_worker) return run(0, parts, 0, parallel);
  ForShares(parallel, parts, 1, [&](int64_t begin, int64_t end, int worker) {
    LoneWorker alone(parallel);
    run(begin, end, worker, alone);
  });
}

}  // namespace onnxd::simd
