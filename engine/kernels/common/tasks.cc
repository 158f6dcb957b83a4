#include "engine/kernels/common/tasks.h"

#include <algorithm>
#include <atomic>

#include "absl/container/fixed_array.h"
#include "engine/base/memory.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {
namespace {

struct alignas(kAlignment) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

void ForShares(Parallel& parallel, int64_t count, int64_t grain, Parallel::RangeBody body) {
  grain = std::max<int64_t>(grain, 1);
  const int granted = parallel.workers();
  const int sharers = Parallel::WorkersFor(granted, count, grain);
  if (sharers == 1) {
    parallel.RunRange(0, count, grain, 0, body);
    return;
  }
  absl::FixedArray<Share, 64> shares(sharers);
  for (int64_t i = 0; i < sharers; ++i) {
    shares[i].next.store(count * i / sharers, std::memory_order_relaxed);
    shares[i].end = count * (i + 1) / sharers;
  }
  parallel.For(sharers, [&](int64_t task, int worker) {
    const int sharer = sharers < granted ? static_cast<int>(task) : worker;
    for (int i = 0; i < sharers; ++i) {
      Share& share = shares[(worker + i) % sharers];
      int64_t begin = share.next.load(std::memory_order_relaxed);
      while (begin < share.end) {
        const int64_t left = share.end - begin;
        const int64_t end = left < 2 * grain ? share.end : begin + left / 2;
        if (!share.next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
        if (!parallel.RunRange(begin, end, grain, sharer, body)) return;
        begin = end;
      }
    }
  });
}

int64_t PartsScratchBytes(int workers, int64_t parts, bool one_per_worker, int64_t bytes) {
  return MultiplySizes(bytes, one_per_worker ? Parallel::WorkersFor(workers, parts, 1) : 1);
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
    Serial alone([&parallel] { return parallel.Interrupted(); });
    run(begin, end, worker, alone);
  });
}

}  // namespace onnxd::simd
