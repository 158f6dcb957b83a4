// The attention of a block of queries that share a head of paged keys and values. Include it after
// hwy/foreach_target.h.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <utility>

#include "engine/kernels/attention/paged_attention.h"
#include "engine/kernels/common/registers.h"

#if defined(ONNXD_KERNELS_PAGED_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_PAGED_BLOCK_INL_H_
#undef ONNXD_KERNELS_PAGED_BLOCK_INL_H_
#else
#define ONNXD_KERNELS_PAGED_BLOCK_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "engine/kernels/reduction/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::paged {

// A head's part of a page is its keys, as [kPageTokens / kKeyGroup, key_size, kKeyGroup], and then
// its values, as [kPageTokens, ValueStride()]. So both products multiply a number by a row of
// vectors, and neither sums across lanes.
inline constexpr int64_t kKeyGroup = 16;

inline constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<float>());
static_assert(kLanes <= kKeyGroup);
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kLanes == kKeyGroup || HWY_ARCH_ARM ? 4 : 2;

// The queries of a block, and the keys that are scored between two updates of their softmax.
inline constexpr int64_t kBlockRows = 4 * kTileRows;
inline constexpr int64_t kSpanKeys = 4 * kPageTokens;

HWY_INLINE float* HeadInPage(const PagedHeads& cache, float* const* pages, int64_t head,
                             int64_t position) {
  return pages[position / kPageTokens] + cache.offset + head * cache.FloatsPerHead();
}
HWY_INLINE float* KeyAt(const PagedHeads& cache, float* const* pages, int64_t head,
                        int64_t position) {
  const int64_t lane = position % kKeyGroup;
  return HeadInPage(cache, pages, head, position) +
         (position % kPageTokens - lane) * cache.key_size + lane;
}
HWY_INLINE float* ValueAt(const PagedHeads& cache, float* const* pages, int64_t head,
                          int64_t position) {
  return HeadInPage(cache, pages, head, position) + kPageTokens * cache.key_size +
         position % kPageTokens * cache.ValueStride();
}

inline void StoreToken(const PagedHeads& cache, float* const* pages, int64_t head, int64_t position,
                       const float* key, const float* value) {
  float* column = KeyAt(cache, pages, head, position);
  for (int64_t i = 0; i < cache.key_size; ++i) column[i * kKeyGroup] = key[i];
  float* row = ValueAt(cache, pages, head, position);
  std::fill(std::copy_n(value, cache.value_size, row), row + cache.ValueStride(), 0.0f);
}

// Normalizes, rotates and scales one head of a query or a key.
inline void PrepareHead(const PagedAttentionArgs& args, int64_t token, const HeadNorm& norm,
                        float scale, const float* HWY_RESTRICT in, float* HWY_RESTRICT out) {
  const int64_t size = args.cache.key_size;
  if (norm.weights != nullptr) {
    float squares = 0;
    for (int64_t i = 0; i < size; ++i) squares += in[i] * in[i];
    scale /= std::sqrt(squares / static_cast<float>(size) + norm.epsilon);
    for (int64_t i = 0; i < size; ++i) out[i] = in[i] * scale * norm.weights[i];
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = in[i] * scale;
  }
  const int64_t pairs = args.pairs;
  if (pairs == 0) return;
  const float* cosines = args.cosines + token * pairs;
  const float* sines = args.sines + token * pairs;
  const hn::ScalableTag<float> d;
  if (args.interleaved) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float real = out[2 * i];
      out[2 * i] = cosines[i] * real - sines[i] * out[2 * i + 1];
      out[2 * i + 1] = sines[i] * real + cosines[i] * out[2 * i + 1];
    }
    return;
  }
  ForVectors(pairs, [&](int64_t i, auto count) HWY_ATTR {
    const auto cosine = LoadSome(d, cosines + i, count);
    const auto sine = LoadSome(d, sines + i, count);
    const auto real = LoadSome(d, out + i, count);
    const auto imaginary = LoadSome(d, out + pairs + i, count);
    StoreSome(hn::NegMulAdd(sine, imaginary, hn::Mul(cosine, real)), d, out + i, count);
    StoreSome(hn::MulAdd(sine, real, hn::Mul(cosine, imaginary)), d, out + pairs + i, count);
  });
}

// C = A * B, or C += A * B, for a few rows and vectors.
struct Tile {
  const float* a;
  int64_t a_stride;
  int64_t k;
  const float* b;
  int64_t b_stride;
  int64_t b_vector_stride;
  float* c;
  int64_t c_stride;
  bool accumulates;
  // As many floats as the tile reads of B are prefetched from here.
  const float* ahead;
};

template <int kRows, int kVectors>
void MultiplyTile(const Tile& tile) {
  const hn::ScalableTag<float> d;
  hn::Vec<decltype(d)> sums[kRows][kVectors];
  ONNXD_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] =
          tile.accumulates ? hn::Load(d, tile.c + r * tile.c_stride + v * kLanes) : hn::Zero(d);
    }
  }
  const float* b = tile.b;
  const float* ahead = tile.ahead;
  for (int64_t i = 0; i < tile.k; ++i, b += tile.b_stride, ahead += kVectors * kLanes) {
    hn::Vec<decltype(d)> row[kVectors];
    ONNXD_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      row[v] = hn::Load(d, b + v * tile.b_vector_stride);
      if (v * kLanes % kKeyGroup == 0) hwy::Prefetch(ahead + v * kLanes);
    }
    ONNXD_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      const auto factor = hn::Set(d, tile.a[r * tile.a_stride + i]);
      ONNXD_UNROLLED
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
    }
  }
  ONNXD_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      hn::Store(sums[r][v], d, tile.c + r * tile.c_stride + v * kLanes);
    }
  }
}

// Multiplies `rows` rows by the next columns, of which `columns` are left. Only the first tile
// prefetches, since the others find B in the cache.
inline void MultiplyRows(Tile tile, int64_t rows, int64_t columns) {
  static constexpr auto kTiles = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{&MultiplyTile<i / kTileVectors + 1, i % kTileVectors + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  const int64_t vectors = std::min<int64_t>(columns / kLanes, kTileVectors);
  for (; rows > 0; rows -= kTileRows) {
    kTiles[(std::min<int64_t>(rows, kTileRows) - 1) * kTileVectors + vectors - 1](tile);
    if (rows <= kTileRows) return;
    tile.a += kTileRows * tile.a_stride;
    tile.c += kTileRows * tile.c_stride;
    tile.ahead = tile.b;
  }
}

// Some queries, and a range of their keys. The queries of a head of the cache are numbered by token
// and then by query head.
struct Task {
  int64_t head;
  int64_t first_row;
  int64_t rows;
  // `begin` is a multiple of kKeyGroup.
  int64_t begin;
  int64_t end;
  // Whether the task first stores its one token's key and value.
  bool appends = false;
  // If a block's keys are split among tasks: where this one leaves its Sums, and for the first of
  // them, how many there are.
  int64_t slot = -1;
  int64_t parts = 0;
};

// A softmax in progress for each row. Its weights are exp(score - peak).
struct Sums {
  static int64_t Floats(const PagedHeads& cache) {
    return RoundUp(kBlockRows * (cache.ValueStride() + 2), kKeyGroup);
  }
  Sums(const PagedHeads& cache, float* memory)
      : values(memory),
        peaks(values + kBlockRows * cache.ValueStride()),
        weights(peaks + kBlockRows) {}

  // [rows, ValueStride()].
  float* values;
  float* peaks;
  float* weights;
};

class Block {
 public:
  static int64_t ScratchFloats(const PagedHeads& cache) {
    return kBlockRows * (kSpanKeys + RoundUp(cache.key_size, kKeyGroup));
  }

  Block(const PagedAttentionArgs& args, const Task& task, float* scratch, const Sums& sums)
      : args_(args),
        cache_(args.cache),
        task_(task),
        group_(args.query_heads / cache_.heads),
        pages_(args.tokens[task.first_row / group_].pages),
        scores_(scratch),
        queries_(scratch + kBlockRows * kSpanKeys),
        sums_(sums) {}

  // `next` is what the thread will probably read after this block, as a prefetch hint.
  void Run(const float* next) {
    const int64_t size = cache_.key_size;
    int64_t token = task_.first_row / group_;
    int64_t member = task_.first_row % group_;
    for (int64_t row = 0; row < task_.rows; ++row) {
      const int64_t head = task_.head * group_ + member;
      PrepareHead(args_, token, args_.query_norm, args_.scale,
                  args_.query.data + token * args_.query.stride + head * size,
                  queries_ + row * size);
      const VisibleKeys& keys = args_.tokens[token];
      rows_[row] = {keys.begin, keys.end,
                    keys.bias != nullptr ? keys.bias + head * keys.bias_head_stride : nullptr};
      if (++member == group_) member = 0, ++token;
    }
    std::fill_n(sums_.values, task_.rows * cache_.ValueStride(), 0.0f);
    std::fill_n(sums_.peaks, task_.rows, kMinusInfinity);
    std::fill_n(sums_.weights, task_.rows, 0.0f);
    for (int64_t begin = task_.begin; begin < task_.end;) {
      const int64_t end = std::min(task_.end, begin - begin % kPageTokens + kSpanKeys);
      Score(begin, end);
      // Taking all the rows through one step before the next lets their long chains of dependent
      // instructions overlap.
      for (int64_t row = 0; row < task_.rows; ++row) Mask(row, begin, end);
      for (int64_t row = 0; row < task_.rows; ++row) RaisePeak(row, end - begin);
      for (int64_t row = 0; row < task_.rows; ++row) Exponentiate(row, end - begin);
      Weigh(begin, end, end < task_.end ? Key(end) : next);
      begin = end;
    }
  }

 private:
  struct Row {
    int64_t begin;
    int64_t end;
    const float* bias;
  };

  static int64_t EndOfPage(int64_t key) { return key - key % kPageTokens + kPageTokens; }
  const float* Key(int64_t key) const { return KeyAt(cache_, pages_, task_.head, key); }
  const float* Value(int64_t key) const { return ValueAt(cache_, pages_, task_.head, key); }

  // Scores whole groups. The lanes past `end` may hold anything.
  void Score(int64_t begin, int64_t end) const {
    const int64_t size = cache_.key_size;
    for (int64_t first = begin; first < end; first = EndOfPage(first)) {
      const int64_t last = std::min(RoundUp(end, kKeyGroup), EndOfPage(first));
      const float* next = last < end ? Key(last) : Value(begin);
      for (int64_t key = first; key < last; key += kTileVectors * kLanes) {
        MultiplyRows({.a = queries_,
                      .a_stride = size,
                      .k = size,
                      .b = Key(key),
                      .b_stride = kKeyGroup,
                      .b_vector_stride = kLanes == kKeyGroup ? size * kKeyGroup : kLanes,
                      .c = scores_ + (key - begin),
                      .c_stride = kSpanKeys,
                      .accumulates = false,
                      .ahead = next + (key - first) * size},
                     task_.rows, last - key);
      }
    }
  }

  // Leaves minus infinity for the keys that the row does not see, and in the rest of the last
  // group.
  void Mask(int64_t row, int64_t begin, int64_t end) const {
    float* scores = scores_ + row * kSpanKeys;
    const int64_t count = RoundUp(end - begin, kKeyGroup);
    const int64_t first = std::clamp(rows_[row].begin, begin, end) - begin;
    const int64_t last = std::clamp(rows_[row].end, begin, end) - begin;
    if (args_.softcap > 0) {
      Activate(Activation::Tanh(), scores + first, last - first, scores + first);
      ScaleRow(scores + first, last - first, args_.softcap);
    }
    if (const float* bias = rows_[row].bias) {
      for (int64_t i = first; i < last; ++i) scores[i] += bias[begin + i];
    }
    std::fill(scores, scores + first, kMinusInfinity);
    // Whole vectors are stored, since loading one that was written in pieces stalls.
    const hn::ScalableTag<float> d;
    for (int64_t i = last - last % kLanes; i < count; i += kLanes) {
      const auto visible = hn::FirstN(d, std::max<int64_t>(last - i, 0));
      hn::Store(hn::IfThenElse(visible, hn::Load(d, scores + i), hn::Set(d, kMinusInfinity)), d,
                scores + i);
    }
  }

  void RaisePeak(int64_t row, int64_t keys) const {
    const float before = sums_.peaks[row];
    const float peak = sums_.peaks[row] =
        std::max(before, RowPeak(scores_ + row * kSpanKeys, RoundUp(keys, kKeyGroup)));
    if (before == kMinusInfinity || peak == before) return;
    const float factor = std::exp(before - peak);
    sums_.weights[row] *= factor;
    ScaleRow(sums_.values + row * cache_.ValueStride(), cache_.ValueStride(), factor);
  }

  void Exponentiate(int64_t row, int64_t keys) const {
    float* scores = scores_ + row * kSpanKeys;
    const float peak = sums_.peaks[row] == kMinusInfinity ? 0 : sums_.peaks[row];
    sums_.weights[row] += SumOfExponentials(scores, RoundUp(keys, kKeyGroup), peak, scores);
  }

  void Weigh(int64_t begin, int64_t end, const float* after) const {
    const int64_t width = cache_.ValueStride();
    for (int64_t first = begin; first < end; first = EndOfPage(first)) {
      const int64_t last = std::min(end, EndOfPage(first));
      const float* next = last < end ? Value(last) : after;
      for (int64_t column = 0; column < width; column += kTileVectors * kLanes) {
        MultiplyRows({.a = scores_ + (first - begin),
                      .a_stride = kSpanKeys,
                      .k = last - first,
                      .b = Value(first) + column,
                      .b_stride = width,
                      .b_vector_stride = kLanes,
                      .c = sums_.values + column,
                      .c_stride = width,
                      .accumulates = true,
                      .ahead = next + column * (last - first)},
                     task_.rows, width - column);
      }
    }
  }

  const PagedAttentionArgs& args_;
  const PagedHeads& cache_;
  const Task& task_;
  int64_t group_;
  float* const* pages_;
  // [rows, kSpanKeys] and [rows, key_size].
  float* scores_;
  float* queries_;
  Sums sums_;
  Row rows_[kBlockRows];
};

}  // namespace onnxd::simd::HWY_NAMESPACE::paged
HWY_AFTER_NAMESPACE();

#endif
