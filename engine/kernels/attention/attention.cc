#include "engine/kernels/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/tensor/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/attention/attention.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/reduction/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;

constexpr int64_t kLanes = hn::MaxLanes(D());
constexpr int64_t kMostBlockRows = 96;
// Up to this many queries read the keys and values in place, as in decoding. More repay packing.
constexpr int64_t kFewQueries = 2;

// The queries in a block, whose scores take at most a quarter of the cache.
int64_t BlockRows(const AttentionSizes& sizes) {
  const int64_t tile = TileRows();
  const int64_t fitting = CacheFloats() / 4 / std::max<int64_t>(sizes.keys, 1) / tile * tile;
  return std::min(sizes.queries, std::clamp(fitting, 4 * tile, kMostBlockRows / tile * tile));
}

// Each row of scores is filled up to whole vectors, since storing part of one is slow.
int64_t ScoreFloats(const AttentionSizes& sizes) {
  return RoundUp(BlockRows(sizes) * RoundUp(sizes.keys, kLanes), kAlignment);
}

int64_t FloatsPerWorker(const AttentionSizes& sizes) {
  return ScoreFloats(sizes) + PackedSize(sizes.depth, sizes.keys) +
         PackedSize(sizes.keys, sizes.value_depth);
}

// Some of the queries of one head.
class Head {
 public:
  Head(const AttentionArgs& args, int64_t index, float* scratch)
      : args_(args),
        sizes_(args.sizes),
        batch_(index / sizes_.heads),
        head_(index % sizes_.heads),
        key_(args.key.At(batch_, head_ / args.group)),
        value_(args.value.At(batch_, head_ / args.group)),
        in_place_(sizes_.queries <= kFewQueries && args.key.column_stride == 1 &&
                  args.value.column_stride == 1),
        scores_(scratch) {
    if (in_place_) return;
    scratch += ScoreFloats(sizes_);
    packed_keys_ = PackB(
        {key_, sizes_.depth, sizes_.keys, args.key.column_stride, args.key.row_stride}, scratch);
    packed_values_ = PackB(
        {value_, sizes_.keys, sizes_.value_depth, args.value.row_stride, args.value.column_stride},
        scratch + PackedSize(sizes_.depth, sizes_.keys));
  }

  void RunBlock(int64_t first, int64_t rows) const {
    // Keys that no query of the block sees are left out of both products.
    const int64_t keys = args_.kept_scores != nullptr ? sizes_.keys : Visible(first + rows - 1);
    const int64_t stride = RoundUp(keys, kLanes);
    const float* query = args_.query.At(batch_, head_, first);
    float* output = args_.output.At(batch_, head_, first);
    if (!in_place_) {
      Gemm({.rows = rows,
            .a = query,
            .a_stride = args_.query.row_stride,
            .b = packed_keys_.Columns(0, stride),
            .c = scores_,
            .c_stride = stride,
            .epilogue = {.alpha = args_.scale}});
    }
    // Each step ends in a long chain of dependent instructions. Taking all the rows through one
    // step before the next lets those chains overlap.
    float peaks[kMostBlockRows];
    for (int64_t row = 0; row < rows; ++row) {
      float* scores = scores_ + row * stride;
      if (in_place_) ScoreInPlace(query + row * args_.query.row_stride, keys, scores);
      peaks[row] = CapAndBias(first + row, keys, scores);
    }
    float factors[kMostBlockRows];
    for (int64_t row = 0; row < rows; ++row) {
      float* scores = scores_ + row * stride;
      factors[row] = Weigh(first + row, keys, peaks[row], scores);
      if (in_place_) MixInPlace(scores, keys, output + row * args_.output.row_stride);
    }
    if (!in_place_) {
      Gemm({.rows = rows,
            .a = scores_,
            .a_stride = stride,
            .b = packed_values_.Rows(0, keys),
            .c = output,
            .c_stride = args_.output.row_stride});
    }
    for (int64_t row = 0; row < rows; ++row) {
      ScaleRow(output + row * args_.output.row_stride, sizes_.value_depth, factors[row]);
    }
  }

 private:
  int64_t Visible(int64_t query) const {
    return args_.causal_offset ? std::min(sizes_.keys, query + *args_.causal_offset + 1)
                               : sizes_.keys;
  }

  void ScoreInPlace(const float* query, int64_t keys, float* scores) const {
    const D d;
    for (int64_t k = 0; k < keys; ++k) {
      const float* key = key_ + k * args_.key.row_stride;
      V sum = hn::Zero(d);
      ForVectors(sizes_.depth, [&](int64_t i, auto count) HWY_ATTR {
        sum = hn::MulAdd(LoadSome(d, query + i, count), LoadSome(d, key + i, count), sum);
      });
      scores[k] = hn::ReduceSum(d, sum) * args_.scale;
    }
  }

  void MixInPlace(const float* weights, int64_t keys, float* output) const {
    const D d;
    std::fill_n(output, sizes_.value_depth, 0.0f);
    for (int64_t k = 0; k < keys; ++k) {
      const float* value = value_ + k * args_.value.row_stride;
      const V weight = hn::Set(d, weights[k]);
      ForVectors(sizes_.value_depth, [&](int64_t i, auto count) HWY_ATTR {
        const V sum =
            hn::MulAdd(weight, LoadSome(d, value + i, count), LoadSome(d, output + i, count));
        StoreSome(sum, d, output + i, count);
      });
    }
  }

  // Also hides the rest of the last vector. Returns the largest of the biased scores.
  float AddBias(int64_t query, int64_t keys, float* scores) const {
    const D d;
    const V lowest = hn::Set(d, kMinusInfinity);
    const float* bias = args_.bias.data != nullptr ? args_.bias.At(batch_, head_, query) : nullptr;
    const bool varies = bias != nullptr && args_.bias.column_stride != 0;
    const V uniform = hn::Set(d, bias != nullptr && keys > 0 ? *bias : 0);
    V peak = lowest;
    ForVectors(keys, [&](int64_t i, auto count) HWY_ATTR {
      const V term = varies ? LoadSome(d, bias + i, count) : uniform;
      const V sum = Padded(hn::Add(hn::LoadU(d, scores + i), term), count, lowest);
      hn::StoreU(sum, d, scores + i);
      peak = hn::Max(peak, sum);
    });
    return hn::ReduceMax(d, peak);
  }

  // Returns the largest of the scores that the query sees.
  float CapAndBias(int64_t query, int64_t keys, float* scores) const {
    if (args_.softcap > 0) {
      ScaleRow(scores, keys, 1 / args_.softcap);
      Activate(Activation::Tanh(), scores, keys, scores);
      ScaleRow(scores, keys, args_.softcap);
    }
    const int64_t visible = Visible(query);
    Keep(ScoreStage::kCapped, query, scores, keys, 1);
    const float peak = AddBias(query, visible, scores);
    Keep(ScoreStage::kBiased, query, scores, visible, 1);
    return peak;
  }

  // Turns one query's scores into weights, and returns the factor that makes their sum 1. Applying
  // that to the output, which is shorter, saves a pass over them.
  float Weigh(int64_t query, int64_t keys, float peak, float* scores) const {
    const int64_t visible = RoundUp(Visible(query), kLanes);
    const float sum = SumOfExponentials(scores, visible, peak, scores);
    const bool weightless = keys == 0 || (args_.nan_as_zero && std::isnan(sum));
    for (int64_t k = weightless ? 0 : visible; k < keys; ++k) scores[k] = 0;
    const float factor = weightless ? 1 : 1 / sum;
    Keep(ScoreStage::kNormalized, query, scores, keys, factor);
    return factor;
  }

  HWY_INLINE void Keep(ScoreStage stage, int64_t query, const float* scores, int64_t count,
                       float factor) const {
    if (args_.kept_scores == nullptr || args_.kept_stage != stage) return;
    float* kept = args_.kept_scores +
                  ((batch_ * sizes_.heads + head_) * sizes_.queries + query) * sizes_.keys;
    for (int64_t k = 0; k < sizes_.keys; ++k) {
      kept[k] = k < count ? scores[k] * factor : kMinusInfinity;
    }
  }

  const AttentionArgs& args_;
  const AttentionSizes& sizes_;
  int64_t batch_;
  int64_t head_;
  const float* key_;
  const float* value_;
  bool in_place_;
  float* scores_;
  PackedB packed_keys_;
  PackedB packed_values_;
};

void AttendOnTarget(const AttentionArgs& args, float* scratch, Parallel& parallel) {
  const AttentionSizes& sizes = args.sizes;
  const int64_t row_outputs = sizes.value_depth + (args.kept_scores != nullptr ? sizes.keys : 0);
  const int64_t heads = sizes.batch * sizes.heads;
  if (heads == 0 || sizes.queries == 0 || row_outputs == 0) return;

  // An exponential costs about as much as this many multiplications.
  constexpr double kSoftmaxWork = 16;
  constexpr double kLeastTaskWork = 1 << 16;
  constexpr double kLongWork = 1 << 26;
  const double head_work = static_cast<double>(sizes.queries + kFewQueries) * sizes.keys *
                           (sizes.depth + sizes.value_depth + kSoftmaxWork);
  const bool is_long = head_work * heads > kLongWork;
  // A head is cut into parts, each of which packs it again, only to keep the threads even.
  const int64_t blocks = CeilDiv(sizes.queries, BlockRows(sizes));
  const int64_t workers = parallel.workers();
  const int64_t parts = heads % workers == 0 ? 1 : std::min(blocks, CeilDiv(4 * workers, heads));
  const int64_t tile = TileRows();
  const int64_t step = std::min(BlockRows(sizes), RoundUp(CeilDiv(sizes.queries, blocks), tile));
  const int64_t share = FloatsPerWorker(sizes);
  const auto grain = static_cast<int64_t>(kLeastTaskWork * parts / (head_work + 1)) + 1;
  ForShares(parallel, heads * parts, grain, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    for (int64_t task = begin; task < end; ++task) {
      const Head head(args, task / parts, scratch + worker * share);
      for (int64_t first = task % parts * step; first < sizes.queries; first += parts * step) {
        if (is_long && parallel.Interrupted()) return;
        head.RunBlock(first, std::min(step, sizes.queries - first));
      }
    }
  });
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(FloatsPerWorker);
HWY_EXPORT(AttendOnTarget);

int64_t AttentionScratchBytes(const AttentionSizes& sizes, int workers) {
  return MultiplySizes(HWY_DYNAMIC_DISPATCH(FloatsPerWorker)(sizes), workers * sizeof(float));
}

void Attend(const AttentionArgs& args, float* scratch, Parallel& parallel) {
  HWY_DYNAMIC_DISPATCH(AttendOnTarget)(args, scratch, parallel);
}

}  // namespace onnxd::simd
#endif
