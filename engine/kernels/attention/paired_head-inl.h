// The attention of one head over many keys with no mask, on the paired products of gemm/paired.h.
// Include it after hwy/foreach_target.h.
//
// Both matmuls are transposed, so each lane is a query. The keys and values are then the rows of A,
// which are scaled once for all the queries, and a slice of scores is already a panel of B. Each
// query keeps a running maximum over the slices.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>

#include "engine/kernels/attention/attention.h"
#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/gemm/paired_tile.h"
#include "engine/kernels/movement/transpose.h"

#if defined(ONNXD_KERNELS_PAIRED_HEAD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_PAIRED_HEAD_INL_H_
#undef ONNXD_KERNELS_PAIRED_HEAD_INL_H_
#else
#define ONNXD_KERNELS_PAIRED_HEAD_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/gemm/tile-inl.h"
#include "engine/kernels/reduction/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2

class PairedHead {
 public:
  // The queries that are run together.
  static constexpr int64_t kQueries = gemm::kWidth;

  // The scratch memory that the kernel needs, or 0 if it does not pay for these sizes on this CPU.
  static int64_t ScratchFloats(const AttentionSizes& sizes) {
    const auto fits = [](int64_t size) { return size >= 32 && size <= kMaxHeadSize; };
    const bool pays = sizes.queries >= kMinTokens && sizes.keys >= kMinTokens && !sizes.strided &&
                      fits(sizes.head_size) && fits(sizes.value_head_size) && PairsPayOnThisCpu();
    return pays ? MultiplySizes(CeilDiv(sizes.keys, kSlice), SliceFloats(sizes)) : 0;
  }

  static bool Suits(const AttentionArgs& args, const AttentionPartition& partition) {
    // Each part prepares the whole head. A Head must be able to take over a block of kQueries.
    return args.sizes.queries / partition.query_parts >= kMinTokens &&
           partition.block_queries >= kQueries && args.masks.empty() && args.softcap <= 0 &&
           !args.extent && !args.edit_scores && args.left_window == AttentionArgs::kUnbounded &&
           args.right_window == AttentionArgs::kUnbounded && args.sinks == nullptr &&
           args.scores.data == nullptr && ScratchFloats(args.sizes) > 0;
  }

  PairedHead(const AttentionArgs& args, int64_t index, float* scratch)
      : args_(args),
        sizes_(args.sizes),
        sample_(index / sizes_.heads),
        head_(index % sizes_.heads),
        scratch_(scratch) {}

  // Scales the keys and values into the scratch memory. Returns false if pairs would be too
  // inaccurate for this head, or if an operand is not finite.
  bool Prepare() {
    const float* keys = args_.key.At(sample_, head_ / args_.group);
    const float* values = args_.value.At(sample_, head_ / args_.group);
    const float scale = args_.scale * args_.operand_scale;
    const float query_norm = LargestNorm(args_.query.At(sample_, head_), args_.query.row_stride,
                                         sizes_.queries, sizes_.head_size);
    const float key_norm = LargestNorm(keys, args_.key.row_stride, sizes_.keys, sizes_.head_size);
    const float value_norm =
        LargestNorm(values, args_.value.row_stride, sizes_.keys, sizes_.value_head_size);
    const auto is_moderate = [](float size) { return size > 1e-9f && size < 1e9f; };
    if (!is_moderate(query_norm) || !is_moderate(key_norm) || !is_moderate(value_norm) ||
        !is_moderate(scale) || query_norm * key_norm * scale > kMaxScore) {
      return false;
    }
    // The largest query and the largest key get the same norm, and the scores are in base 2.
    const float both = scale * std::numbers::log2e_v<float>;
    const float key_scale = std::sqrt(both * query_norm / key_norm);
    query_scale_ = both / key_scale;
    value_scale_ = kValueNorm / value_norm;
    abreast_ = TilesAbreast(sizes_);

    for (int64_t first = 0; first < sizes_.keys; first += kSlice) {
      const Slice slice = SliceAt(first);
      for (int64_t i = 0; i < slice.count; ++i) {
        slice.key_terms[i] = ScaleForPairs(keys + (first + i) * args_.key.row_stride,
                                           sizes_.head_size, key_scale, KeyOf(slice, i));
      }
      Serial serial;
      StridedCopy(DType::kFloat32, Shape{sizes_.value_head_size, slice.count},
                  Shape{1, args_.value.row_stride}, Shape{kPairedRowStride, 1})
          .Run(values + first * args_.value.row_stride, slice.values, serial);
      for (int64_t i = 0; i < sizes_.value_head_size; ++i) {
        float* row = slice.values + i * kPairedRowStride;
        row[kSlice + 1] = RemoveMean(row, slice.count) * value_scale_;
        std::fill(row + slice.count, row + slice.padded(), 0.0f);
        row[kSlice] = ScaleForPairs(row, slice.padded(), value_scale_, row);
      }
    }
    return true;
  }

  // Writes the results of at most kQueries queries. Returns false instead if one's results are all
  // so small, beside the largest value vector, that their rounding errors could matter.
  bool Run(int64_t first, int64_t count) const {
    const D d;
    HWY_ALIGN float queries[kMaxHeadSize * kQueries];
    PackB(
        {args_.query.At(sample_, head_, first), sizes_.head_size, count, 1, args_.query.row_stride},
        queries);
    ScaleRow(queries, sizes_.head_size * kQueries, query_scale_);

    State state = {};
    std::fill_n(state.peak, kQueries, kMinusInfinity);
    for (int64_t key = 0; key < sizes_.keys; key += kSlice) AddSlice(SliceAt(key), queries, state);

    for (int64_t lane = 0; lane < count; lane += kLanes) {
      const V total = hn::Load(d, state.total + lane);
      const V factor = hn::Div(hn::Set(d, 1 / value_scale_), total);
      V largest = hn::Zero(d);
      for (int64_t i = 0; i < sizes_.value_head_size; ++i) {
        float* sum = state.sums + i * kQueries + lane;
        largest = hn::Max(largest, hn::Abs(hn::Load(d, sum)));
        hn::Store(hn::Mul(hn::Load(d, sum), factor), d, sum);
      }
      const auto is_small = hn::Lt(largest, hn::Mul(total, hn::Set(d, kLeastResult)));
      if (!hn::AllFalse(d, hn::And(is_small, hn::FirstN(d, count - lane)))) return false;
    }
    Serial serial;
    StridedCopy(DType::kFloat32, Shape{count, sizes_.value_head_size}, Shape{1, kQueries},
                Shape{args_.output.row_stride, 1})
        .Run(state.sums, args_.output.At(sample_, head_, first), serial);
    return true;
  }

 private:
  using D = gemm::D;
  using V = gemm::V;
  static constexpr int64_t kLanes = gemm::kLanes;
  static constexpr std::span<const PairedKernel> kKernels =
      kPairedKernels<(HWY_TARGET <= HWY_AVX3)>;
  static constexpr int64_t kTileRows = std::ssize(kKernels);
  // Whole tiles on every target, and whole thirds.
  static constexpr int64_t kSlice = 240;
  // With fewer tokens, preparing the keys and values takes the gain.
  static constexpr int64_t kMinTokens = 448;
  static constexpr int64_t kMaxHeadSize = 128;

  // A score's error grows with the norms of its query and its key, and becomes the relative error
  // of its weight. Up to this product of the norms, that is under 1e-5.
  static constexpr float kMaxScore = 64;
  // Weights are at most 1, and most are far smaller. The largest value vector gets this norm.
  static constexpr float kValueNorm = 1;
  // The least that a query's largest result may be, on that scale.
  static constexpr float kLeastResult = kValueNorm / 128;

  // Some keys and their values, scaled.
  struct Slice {
    // The kernels need three terms.
    int64_t padded() const { return std::max<int64_t>(count, 3); }

    int64_t count;
    bool is_last;
    // What ScaleForPairs gave for each key.
    float* key_terms;
    // See KeyOf.
    float* keys;
    // Transposed, in rows of kPairedRowStride. Elements kSlice and kSlice + 1 of a row are what
    // ScaleForPairs gave, and the mean that was removed.
    float* values;
  };

  // The softmax of each query over the slices so far.
  struct State {
    HWY_ALIGN float peak[kQueries];
    HWY_ALIGN float total[kQueries];
    HWY_ALIGN float sums[kMaxHeadSize * kQueries];
  };

  // What one slice gives for each query.
  struct SliceSums {
    // The factor by which the weights of earlier slices shrink.
    V decay[2];
    // The sum of the weights, and of the products of their pairs.
    V total[2];
    V pairs[2];
  };

  // A kernel's rows are longer than a key, so several tiles of keys lie side by side.
  static int64_t TilesAbreast(const AttentionSizes& sizes) {
    return kPairedRowStride / RoundUp(sizes.head_size, kLanes);
  }
  static int64_t KeyRows(const AttentionSizes& sizes) {
    return CeilDiv(kSlice / kTileRows, TilesAbreast(sizes)) * kTileRows;
  }
  static int64_t SliceFloats(const AttentionSizes& sizes) {
    return (1 + KeyRows(sizes) + sizes.value_head_size) * kPairedRowStride;
  }

  Slice SliceAt(int64_t first_key) const {
    float* start = scratch_ + first_key / kSlice * SliceFloats(sizes_);
    float* keys = start + kPairedRowStride;
    return {std::min(kSlice, sizes_.keys - first_key), first_key + kSlice >= sizes_.keys, start,
            keys, keys + KeyRows(sizes_) * kPairedRowStride};
  }

  float* KeyOf(const Slice& slice, int64_t key) const {
    const int64_t tile = key / kTileRows;
    return slice.keys + (tile / abreast_ * kTileRows + key % kTileRows) * kPairedRowStride +
           tile % abreast_ * RoundUp(sizes_.head_size, kLanes);
  }

  // NaN if a row has one.
  static float LargestNorm(const float* row, int64_t stride, int64_t rows, int64_t size) {
    const D d;
    V largest = hn::Zero(d);
    for (; rows > 0; --rows, row += stride) {
      V squares = hn::Zero(d);
      ForVectors(size, [&](int64_t i, auto lanes) HWY_ATTR {
        const V some = LoadSome(d, row + i, lanes);
        squares = hn::MulAdd(some, some, squares);
      });
      largest = MaxOrNan(largest, hn::SumOfLanes(d, squares));
    }
    return std::sqrt(hn::GetLane(largest));
  }

  // Neighbouring values are alike, and what they share would make the products of their pairs
  // large.
  static float RemoveMean(float* row, int64_t size) {
    const D d;
    V sum = hn::Zero(d);
    ForVectors(size, [&](int64_t i, auto lanes)
                         HWY_ATTR { sum = hn::Add(sum, LoadSome(d, row + i, lanes)); });
    const V mean = hn::Div(hn::SumOfLanes(d, sum), hn::Set(d, static_cast<float>(size)));
    ForVectors(size, [&](int64_t i, auto lanes) HWY_ATTR {
      hn::StoreU(hn::Sub(LoadSome(d, row + i, lanes), mean), d, row + i);
    });
    return hn::GetLane(mean);
  }

  // Scales a row of A, and returns minus the sum of the products of its pairs. Writes whole
  // vectors.
  static float ScaleForPairs(const float* from, int64_t size, float scale, float* to) {
    const D d;
    V pairs = hn::Zero(d);
    ForVectors(size / 3, [&](int64_t i, auto lanes) HWY_ATTR {
      pairs =
          hn::MulAdd(LoadSome(d, from + i, lanes), LoadSome(d, from + size / 3 + i, lanes), pairs);
    });
    ForVectors(size, [&](int64_t i, auto lanes) HWY_ATTR {
      hn::StoreU(hn::Mul(LoadSome(d, from + i, lanes), hn::Set(d, scale)), d, to + i);
    });
    return -hn::ReduceSum(d, pairs) * scale * scale;
  }

  // 2^x for x <= 0, but at least 2^-64, which keeps subnormal numbers out of the sums.
  static HWY_INLINE V Weight(V x) {
    const D d;
    x = hn::Max(x, hn::Set(d, -64.0f));
    const V rounder = hn::Set(d, kExponentRounder);
    const V rounded = hn::Add(x, rounder);
    const V fraction = hn::Sub(x, hn::Sub(rounded, rounder));
    return hn::Mul(PowerOfTwo(d, rounded),
                   Polynomial(d, fraction, 0.00132647706f, 0.00967151497f, 0.0555073366f,
                              0.24022242f, 0.693146978f, 1.0f));
  }

  void AddSlice(const Slice& slice, const float* queries, State& state) const {
    const D d;
    // Each matmul prefetches what follows its own rows: the values, and then the next keys.
    const auto fetching = [](const float* from, int64_t floats, int64_t steps) {
      const int64_t step = CeilDiv(floats * sizeof(float), 3 * steps);
      return PairedTile{.fetch = reinterpret_cast<const char*>(from),
                        .fetch_step = step,
                        .stream_bytes = step * steps};
    };
    const int64_t value_floats = sizes_.value_head_size * kPairedRowStride;

    // A query's own term is left out, since the softmax ignores what all its scores have in common.
    HWY_ALIGN float weights[kSlice * kQueries];
    PairedTile tile =
        fetching(slice.values, value_floats, kSlice / kTileRows * (sizes_.head_size / 3));
    tile.b = queries;
    tile.k = sizes_.head_size;
    for (int64_t key = 0; key < slice.count; key += kTileRows) {
      tile.a = KeyOf(slice, key);
      tile.sums = weights + key * kQueries;
      kKernels[std::min(kTileRows, slice.count - key) - 1](tile);
      tile.fetch += tile.k / 3 * tile.fetch_step;
    }

    const auto [decay, total, pairs] = Exponentiate(slice, weights, state);

    const RowTiles tiles(sizes_.value_head_size, kTileRows);
    const float* next = slice.is_last ? scratch_ : slice.values + value_floats;
    HWY_ALIGN float sums[kTileRows * kQueries];
    tile = fetching(next, slice.values - slice.key_terms, tiles.count * (kSlice / 3));
    tile.a = slice.values;
    tile.b = weights;
    tile.k = slice.padded();
    tile.sums = sums;
    float* to = state.sums;
    for (int64_t i = 0; i < tiles.count; ++i) {
      kKernels[tiles.Rows(i) - 1](tile);
      tile.fetch += tile.k / 3 * tile.fetch_step;
      for (int64_t r = 0; r < tiles.Rows(i); ++r, tile.a += kPairedRowStride) {
        ONNXD_UNROLLED for (int v = 0; v < 2; ++v, to += kLanes) {
          const V sum = hn::Sub(hn::Load(d, sums + r * kQueries + v * kLanes), pairs[v]);
          const V centered = hn::Add(sum, hn::Set(d, tile.a[kSlice]));
          const V terms = hn::MulAdd(total[v], hn::Set(d, tile.a[kSlice + 1]), centered);
          hn::Store(hn::MulAdd(hn::Load(d, to), decay[v], terms), d, to);
        }
      }
    }
  }

  // Turns a slice's scores into weights.
  static HWY_INLINE SliceSums Exponentiate(const Slice& slice, float* weights, State& state) {
    const D d;
    const auto each_vector = [&](int64_t keys, auto visit) HWY_ATTR {
      for (int64_t key = 0; key < keys; ++key) {
        ONNXD_UNROLLED for (int v = 0; v < 2; ++v)
            visit(key, v, weights + key * kQueries + v * kLanes);
      }
    };
    V peak[2] = {hn::Load(d, state.peak), hn::Load(d, state.peak + kLanes)};
    const float* const key_terms = slice.key_terms;
    each_vector(slice.count, [&](int64_t key, int v, float* at) HWY_ATTR {
      const V score = hn::Add(hn::Load(d, at), hn::Set(d, key_terms[key]));
      hn::Store(score, d, at);
      peak[v] = hn::Max(peak[v], score);
    });
    V total[2] = {hn::Zero(d), hn::Zero(d)};
    each_vector(slice.count, [&](int64_t, int v, float* at) HWY_ATTR {
      const V weight = Weight(hn::Sub(hn::Load(d, at), peak[v]));
      hn::Store(weight, d, at);
      total[v] = hn::Add(total[v], weight);
    });
    std::fill(weights + slice.count * kQueries, weights + slice.padded() * kQueries, 0.0f);
    const int64_t third = slice.padded() / 3;
    V pairs[2] = {hn::Zero(d), hn::Zero(d)};
    each_vector(third, [&](int64_t, int v, float* at) HWY_ATTR {
      pairs[v] = hn::MulAdd(hn::Load(d, at), hn::Load(d, at + third * kQueries), pairs[v]);
    });
    V decay[2];
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      decay[v] = Weight(hn::Sub(hn::Load(d, state.peak + v * kLanes), peak[v]));
      hn::Store(peak[v], d, state.peak + v * kLanes);
      float* before = state.total + v * kLanes;
      hn::Store(hn::MulAdd(hn::Load(d, before), decay[v], total[v]), d, before);
    }
    return {{decay[0], decay[1]}, {total[0], total[1]}, {pairs[0], pairs[1]}};
  }

  const AttentionArgs& args_;
  const AttentionSizes& sizes_;
  int64_t sample_;
  int64_t head_;
  float* scratch_;
  int64_t abreast_ = 1;
  float query_scale_ = 1;
  float value_scale_ = 1;
};

#else

struct PairedHead {
  static constexpr int64_t kQueries = 1;
  static int64_t ScratchFloats(const AttentionSizes& /*sizes*/) { return 0; }
  static bool Suits(const AttentionArgs& /*args*/, const AttentionPartition& /*partition*/) {
    return false;
  }
  PairedHead(const AttentionArgs& /*args*/, int64_t /*index*/, float* /*scratch*/) {}
  static bool Prepare() { return false; }
  static bool Run(int64_t /*first*/, int64_t /*count*/) { return false; }
};

#endif

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
