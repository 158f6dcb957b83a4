#include "engine/kernels/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/gemm/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/attention/attention.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/attention/head-inl.h"
#include "engine/kernels/attention/short_head-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// The scratch memory of one call. Given a null pointer, it only counts the bytes.
class Workspace {
 public:
  Workspace(const AttentionSizes& sizes, const AttentionPartition& partition, std::byte* memory)
      : in_place_(partition.in_place),
        score_floats_(Padded(MultiplySizes(partition.block_queries,
                                           RoundUp(sizes.keys, kScoreLanes) + kScoreLanes))),
        key_floats_(in_place_ ? 0 : Padded(PackedSize(sizes.head_size, sizes.keys))),
        value_floats_(in_place_ ? 0 : Padded(PackedSize(sizes.keys, sizes.value_head_size))) {
    ScratchLayout layout(memory);
    workers_ = layout.Take<float>(MultiplySizes(FloatsPerWorker(), partition.workers));
    const int64_t rows = partition.key_parts > 1 ? partition.tasks * sizes.queries : 0;
    part_outputs = layout.Take<float>(MultiplySizes(rows, sizes.value_head_size));
    part_states = layout.Take<SoftmaxState>(rows);
    bytes = layout.bytes();
  }

  HeadScratch Of(int worker) const {
    float* scores = workers_ + worker * FloatsPerWorker();
    if (in_place_) return {scores, nullptr, nullptr};
    return {scores, scores + score_floats_, scores + score_floats_ + key_floats_};
  }

  // The results of the key parts: [head, key part, query, value_head_size], and a state for each.
  float* part_outputs;
  SoftmaxState* part_states;
  int64_t bytes;

 private:
  static int64_t Padded(int64_t floats) {
    return RoundUp(std::min(floats, kMaxElements), kAlignment);
  }
  int64_t FloatsPerWorker() const { return score_floats_ + key_floats_ + value_floats_; }

  bool in_place_;
  int64_t score_floats_;
  int64_t key_floats_;
  int64_t value_floats_;
  float* workers_;
};

// Combines one head's key parts, each weighted by its fraction of the softmax denominator. Returns
// false if a result is not finite, as when a query sees no key.
bool MergeKeyParts(const AttentionArgs& args, const Workspace& workspace, int64_t head,
                   int64_t parts) {
  const AttentionSizes& sizes = args.sizes;
  const int64_t width = sizes.value_head_size;
  for (int64_t query = 0; query < sizes.queries; ++query) {
    const auto row_of = [&](int64_t part) { return (head * parts + part) * sizes.queries + query; };
    float peak = kMinusInfinity;
    for (int64_t part = 0; part < parts; ++part)
      peak = std::max(peak, workspace.part_states[row_of(part)].peak);
    float* output = args.output.At(head / sizes.heads, head % sizes.heads, query);
    std::fill_n(output, width, 0.0f);
    float total = 0;
    for (int64_t part = 0; part < parts; ++part) {
      const SoftmaxState& state = workspace.part_states[row_of(part)];
      const float share = state.sum * std::exp(state.peak - peak);
      AddWeightedRows<1>(&share, workspace.part_outputs + row_of(part) * width, 0, width, output);
      total += share;
    }
    const float factor = 1 / total;
    if (!ScaleToFinite(output, 0, 1, width, &factor)) return false;
  }
  return true;
}

void AttendByKeyParts(const AttentionArgs& args, const AttentionPartition& partition,
                      const Workspace& workspace, Parallel& parallel) {
  const int64_t queries = args.sizes.queries;
  const int64_t width = args.sizes.value_head_size;
  const int64_t parts = partition.key_parts;
  ForShares(parallel, partition.tasks, partition.grain,
            [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
              for (int64_t task = begin; task < end; ++task) {
                Head(args, task / parts, workspace.Of(worker), task % parts, parts)
                    .RunBlock(0, queries, workspace.part_outputs + task * queries * width, width,
                              workspace.part_states + task * queries);
              }
            });
  if (parallel.Interrupted()) return;
  // The grain size also limits the merge to the workers that have scratch memory.
  constexpr int64_t kMinMergedFloats = 1 << 14;
  const int64_t heads = partition.tasks / parts;
  const int64_t grain =
      std::max(kMinMergedFloats / (parts * queries * width), CeilDiv(heads, partition.workers));
  ForShares(parallel, heads, grain, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    for (int64_t head = begin; head < end; ++head) {
      // The rules for NaN, infinities and fully masked rows need the whole row.
      if (!MergeKeyParts(args, workspace, head, parts))
        Head(args, head, workspace.Of(worker)).RunBlock(0, queries);
    }
  });
}

AttentionPartition Partition(const AttentionSizes& sizes, int workers, bool may_split_keys) {
  return PartitionAttention(sizes, {workers, TileRows(), CacheFloats()}, may_split_keys);
}

int64_t ScratchBytesOnTarget(const AttentionSizes& sizes, int workers) {
  const auto bytes = [&](bool may_split_keys) {
    return Workspace(sizes, Partition(sizes, workers, may_split_keys), nullptr).bytes;
  };
  return std::max(bytes(true), bytes(false));
}

void AttendOnTarget(const AttentionArgs& args, std::byte* scratch, Parallel& parallel) {
  const AttentionSizes& sizes = args.sizes;
  const bool reports_scores = args.scores.data != nullptr && args.scores.keys > 0;
  if (sizes.value_head_size == 0 && !reports_scores) return;
  const AttentionPartition partition = Partition(sizes, parallel.workers(), !reports_scores);
  const Workspace workspace(sizes, partition, scratch);
  if (partition.key_parts > 1) return AttendByKeyParts(args, partition, workspace, parallel);

  const int64_t parts = partition.query_parts;
  const int64_t block = partition.block_queries;
  const bool is_short = parts == 1 && ShortHead::Suits(args);
  ForShares(parallel, partition.tasks, partition.grain,
            [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
              for (int64_t task = begin; task < end; ++task) {
                if (is_short && ShortHead(args, task).Run()) continue;
                const Head head(args, task / parts, workspace.Of(worker));
                for (int64_t first = task % parts * block; first < sizes.queries;
                     first += parts * block) {
                  if (partition.is_long && parallel.Interrupted()) return;
                  head.RunBlock(first, std::min(block, sizes.queries - first));
                }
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

int64_t AttentionScratchBytes(const AttentionSizes& sizes, int workers) {
  return HWY_DYNAMIC_DISPATCH(ScratchBytesOnTarget)(sizes, workers);
}

void Attend(const AttentionArgs& args, std::byte* scratch, Parallel& parallel) {
  HWY_DYNAMIC_DISPATCH(AttendOnTarget)(args, scratch, parallel);
}

}  // namespace onnxd::simd
#endif
