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
// Room for the Sums of blocks whose keys are split among threads.
constexpr int64_t kSplitFloatsPerWorker = 64 << 10;

int64_t FloatsPerWorker(const PagedHeads& cache) {
  return Block::ScratchFloats(cache) + 2 * Sums::Floats(cache, kBlockRows);
}

int64_t ScratchBytesOnTarget(const PagedHeads& cache, int workers) {
  return workers * (FloatsPerWorker(cache) + kSplitFloatsPerWorker) * int64_t{sizeof(float)};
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
      if (task.later_spans == 0) continue;
      const Sums total = SumsAt(task, task.sums);
      for (int64_t span = 1; span <= task.later_spans; ++span)
        total.Merge(SumsAt(task, task.sums, span));
      Finish(task, total);
    }
  }

 private:
  int64_t Work(const Task& task) const {
    return (task.end - task.begin) * (cache_.key_size + cache_.value_size) *
           CeilDiv(task.rows, kTileRows);
  }
  float* Scratch(int64_t worker) const { return scratch_ + worker * FloatsPerWorker(cache_); }
  Sums SumsAt(const Task& task, float* memory, int64_t index = 0) const {
    return {cache_, task.rows, memory + index * Sums::Floats(cache_, task.rows)};
  }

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

  // Splits blocks between their spans, so that no task has much more than `max_work`.
  Tasks SplitKeys(const Tasks& blocks, int64_t max_work) const {
    Tasks tasks;
    float* room = Scratch(workers_);
    const float* const room_end = room + workers_ * kSplitFloatsPerWorker;
    for (const Task& block : blocks) {
      const int64_t floats = Sums::Floats(cache_, block.rows);
      const int64_t first = block.begin / kSpanKeys;
      const int64_t end = CeilDiv(block.end, kSpanKeys);
      const int64_t step = CeilDiv(end - first, CeilDiv(Work(block), max_work));
      const int64_t later = std::min(end - first - step, (room_end - room) / floats - 1);
      Task& leader = tasks.emplace_back(block);
      if (later <= 0) continue;
      leader.end = (end - later) * kSpanKeys;
      leader.appends = false;
      leader.sums = std::exchange(room, room + floats);
      leader.later_spans = later;
      for (int64_t span = end - later; span < end; span += step) {
        Task& task = tasks.emplace_back(block);
        task.begin = span * kSpanKeys;
        task.end = std::min(block.end, (span + step) * kSpanKeys);
        task.appends = block.appends && task.end == block.end;
        task.sums = std::exchange(room, room + std::min(step, end - span) * floats);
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
    const Block block(args_, task, Scratch(worker));
    float* own = Scratch(worker) + Block::ScratchFloats(cache_);
    const Sums total = SumsAt(task, task.sums != nullptr ? task.sums : own);
    const bool merges = task.sums == nullptr || task.later_spans > 0;
    for (int64_t begin = task.begin, span = 0; begin < task.end; ++span) {
      const int64_t end = std::min(task.end, begin - begin % kSpanKeys + kSpanKeys);
      const Sums sums = span == 0 ? total
                        : merges  ? SumsAt(task, own, 1)
                                  : SumsAt(task, task.sums, span);
      block.RunSpan(begin, end, sums, end < task.end ? Keys(task, end) : Keys(next, next.begin));
      if (span > 0 && merges) total.Merge(sums);
      begin = end;
    }
    if (task.sums == nullptr) Finish(task, total);
  }

  const float* Keys(const Task& task, int64_t position) const {
    return KeyAt(cache_, args_.tokens[task.first_row / group_].pages, task.head, position);
  }

  // Not inlined, so that its arithmetic is compiled in one way only.
  HWY_NOINLINE void Finish(const Task& task, const Sums& sums) const {
    const int64_t size = cache_.value_size;
    for (int64_t row = 0; row < task.rows; ++row) {
      const int64_t token = (task.first_row + row) / group_;
      const int64_t head = task.head * group_ + (task.first_row + row) % group_;
      float total = sums.weights[row];
      if (args_.sinks != nullptr && total != 0)
        total += std::exp(args_.sinks[head] - sums.peaks[row]);
      const float factor = total == 0 ? 0 : 1 / total;
      float* HWY_RESTRICT output = args_.output + (token * args_.query_heads + head) * size;
      for (int64_t i = 0; i < size; ++i) output[i] = factor * sums.values[row * sums.width + i];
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
