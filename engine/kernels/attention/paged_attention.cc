#include "engine/kernels/attention/paged_attention.h"

#include <algorithm>
#include <cmath>

#include "absl/container/inlined_vector.h"
#include "engine/kernels/common/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/attention/paged_attention.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/attention/paged_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace paged;
using Tasks = absl::InlinedVector<Task, 32>;

// Work is counted in floats of the cache that are read for one tile of queries.
constexpr int64_t kMinSharedWork = 8 << 10;
constexpr int64_t kWorkBetweenChecks = 1 << 22;
// Blocks are split by their keys until no task has more than half of a thread's share. That leaves
// fewer than this many parts for each thread.
constexpr int64_t kSlotsPerWorker = 4;

int64_t FloatsPerWorker(const PagedHeads& cache) {
  return Block::ScratchFloats(cache) + Sums::Floats(cache);
}

int64_t ScratchBytesOnTarget(const PagedHeads& cache, int workers) {
  return workers * (FloatsPerWorker(cache) + kSlotsPerWorker * Sums::Floats(cache)) *
         static_cast<int64_t>(sizeof(float));
}

class Call {
 public:
  Call(const PagedAttentionArgs& args, float* scratch, Parallel& parallel)
      : args_(args),
        cache_(args.cache),
        group_(args.query_heads / cache_.heads),
        scratch_(scratch),
        parallel_(parallel),
        workers_(parallel.workers()) {}

  void Run() {
    Tasks tasks;
    const int64_t count = std::ssize(args_.tokens);
    for (int64_t first = 0, end = 0; first < count; first = end) {
      while (end < count && args_.tokens[end].pages == args_.tokens[first].pages) ++end;
      AddSequence(first, end, tasks);
    }
    if (parallel_.Interrupted()) return;
    int64_t work = 0;
    for (const Task& task : tasks) work += Work(task);
    const bool is_shared = workers_ > 1 && work >= kMinSharedWork;
    if (is_shared) tasks = SplitKeys(tasks, CeilDiv(work, 2 * workers_));
    const int64_t task_count = std::ssize(tasks);
    ForShares(parallel_, task_count, is_shared ? 1 : task_count,
              [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
                for (int64_t i = begin; i < end; ++i) {
                  if (work >= kWorkBetweenChecks && parallel_.Interrupted()) return;
                  RunTask(tasks[i], tasks[std::min(i + 1, task_count - 1)], worker);
                }
              });
    if (!is_shared || parallel_.Interrupted()) return;
    for (const Task& task : tasks) {
      if (task.parts > 0) Finish(task, Slot(task.slot), task.parts);
    }
  }

 private:
  int64_t Work(const Task& task) const {
    return (task.end - task.begin) * (cache_.key_size + cache_.value_size) *
           CeilDiv(task.rows, kTileRows);
  }
  float* Scratch(int64_t worker) const { return scratch_ + worker * FloatsPerWorker(cache_); }
  float* Slot(int64_t slot) const { return Scratch(workers_) + slot * Sums::Floats(cache_); }

  // A single token is stored by the task that reads it, which saves the threads a hand-over.
  void AddSequence(int64_t first, int64_t end, Tasks& tasks) const {
    const bool adds_keys = args_.key.data != nullptr;
    const bool task_appends = adds_keys && end - first == 1 && group_ <= kBlockRows;
    if (adds_keys && !task_appends) {
      parallel_.ForRanges(end - first, kKeyGroup,
                          [&](int64_t from, int64_t to, int worker) HWY_ATTR {
                            for (int64_t head = 0; head < cache_.heads; ++head) {
                              for (int64_t token = from; token < to; ++token)
                                Append(first + token, head, worker);
                            }
                          });
    }
    for (int64_t head = 0; head < cache_.heads; ++head) {
      for (int64_t row = first * group_; row < end * group_; row += kBlockRows) {
        Task task = {head,      row, std::min(kBlockRows, end * group_ - row),
                     INT64_MAX, 0,   task_appends};
        for (int64_t token = row / group_; token * group_ < row + task.rows; ++token) {
          task.begin = std::min(task.begin, args_.tokens[token].begin);
          task.end = std::max(task.end, args_.tokens[token].end);
        }
        task.begin -= task.begin % kKeyGroup;
        tasks.push_back(task);
      }
    }
  }

  Tasks SplitKeys(const Tasks& blocks, int64_t max_work) const {
    Tasks tasks;
    int64_t slots = 0;
    for (const Task& block : blocks) {
      const int64_t groups = CeilDiv(block.end - block.begin, kKeyGroup);
      const int64_t parts = std::min(CeilDiv(Work(block), max_work), groups / 2);
      if (parts <= 1) {
        tasks.push_back(block);
        continue;
      }
      for (int64_t part = 0; part < parts; ++part) {
        Task& task = tasks.emplace_back(block);
        task.begin = block.begin + groups * part / parts * kKeyGroup;
        task.end = std::min(block.end, block.begin + groups * (part + 1) / parts * kKeyGroup);
        task.appends = block.appends && part + 1 == parts;
        task.slot = slots++;
        task.parts = part == 0 ? parts : 0;
      }
    }
    return tasks;
  }

  void Append(int64_t token, int64_t head, int worker) const {
    float* key = Scratch(worker);
    PrepareHead(args_, token, args_.key_norm, 1,
                args_.key.data + token * args_.key.stride + head * cache_.key_size, key);
    const VisibleKeys& keys = args_.tokens[token];
    StoreToken(cache_, keys.pages, head, keys.end - 1, key,
               args_.value.data + token * args_.value.stride + head * cache_.value_size);
  }

  void RunTask(const Task& task, const Task& next, int worker) const {
    if (task.appends) Append(task.first_row / group_, task.head, worker);
    float* sums = task.slot < 0 ? Scratch(worker) + Block::ScratchFloats(cache_) : Slot(task.slot);
    Block(args_, task, Scratch(worker), Sums(cache_, sums))
        .Run(KeyAt(cache_, args_.tokens[next.first_row / group_].pages, next.head, next.begin));
    if (task.slot < 0) Finish(task, sums, 1);
  }

  // Writes a block's output from the consecutive Sums of its parts.
  void Finish(const Task& task, float* memory, int64_t parts) const {
    const auto sums = [&](int64_t part) {
      return Sums(cache_, memory + part * Sums::Floats(cache_));
    };
    const int64_t size = cache_.value_size;
    for (int64_t row = 0; row < task.rows; ++row) {
      const int64_t token = (task.first_row + row) / group_;
      const int64_t head = task.head * group_ + (task.first_row + row) % group_;
      const float sink = args_.sinks != nullptr ? args_.sinks[head] : kMinusInfinity;
      float peak = sink;
      for (int64_t part = 0; part < parts; ++part) peak = std::max(peak, sums(part).peaks[row]);
      const auto share = [peak](float own) { return own == peak ? 1 : std::exp(own - peak); };
      float total = args_.sinks != nullptr ? share(sink) : 0;
      for (int64_t part = 0; part < parts; ++part) {
        float& own = sums(part).peaks[row];
        own = share(own);
        total += own * sums(part).weights[row];
      }
      float* HWY_RESTRICT output = args_.output + (token * args_.query_heads + head) * size;
      for (int64_t part = 0; part < parts; ++part) {
        const float factor = total == 0 ? 0 : sums(part).peaks[row] / total;
        const float* values = sums(part).values + row * cache_.ValueStride();
        for (int64_t i = 0; i < size; ++i)
          output[i] = (part > 0 ? output[i] : 0) + factor * values[i];
      }
    }
  }

  const PagedAttentionArgs& args_;
  const PagedHeads& cache_;
  int64_t group_;
  float* scratch_;
  Parallel& parallel_;
  int64_t workers_;
};

void AttendOnTarget(const PagedAttentionArgs& args, std::byte* scratch, Parallel& parallel) {
  Call(args, reinterpret_cast<float*>(scratch), parallel).Run();
}

void FillOnTarget(const PagedHeads& cache, const float* keys, const float* values, int64_t count,
                  float* const* pages, Parallel& parallel) {
  constexpr int64_t kGrain = 4 * kPageTokens;
  parallel.ForRanges(cache.heads * count, kGrain, [&](int64_t begin, int64_t end, int) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      StoreToken(cache, pages, i / count, i % count, keys + i * cache.key_size,
                 values + i * cache.value_size);
    }
  });
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ScratchBytesOnTarget);
HWY_EXPORT(AttendOnTarget);
HWY_EXPORT(FillOnTarget);

int64_t PagedAttentionScratchBytes(const PagedHeads& cache, int workers) {
  return HWY_DYNAMIC_DISPATCH(ScratchBytesOnTarget)(cache, workers);
}

void AttendPaged(const PagedAttentionArgs& args, std::byte* scratch, Parallel& parallel) {
  HWY_DYNAMIC_DISPATCH(AttendOnTarget)(args, scratch, parallel);
}

void FillPages(const PagedHeads& cache, const float* keys, const float* values, int64_t count,
               float* const* pages, Parallel& parallel) {
  HWY_DYNAMIC_DISPATCH(FillOnTarget)(cache, keys, values, count, pages, parallel);
}

}  // namespace onnxd::simd
#endif
