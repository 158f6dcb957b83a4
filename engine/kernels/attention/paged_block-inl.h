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

// The most queries that are multiplied by a page while it is in the cache.
inline constexpr int64_t kBlockRows = 4 * kTileRows;
// Each aligned span of keys gets a softmax of its own, and those are merged in order. So a token's
// result has the same bits however the work is divided. That matters to models that round their
// activations to int8, where a difference in the last bit grows until it changes the text.
inline constexpr int64_t kSpanKeys = 2 * kPageTokens;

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
inline HWY_NOINLINE void PrepareHead(const PagedAttentionArgs& args, int64_t token,
                                     const HeadNorm& norm, float scale,
                                     const float* HWY_RESTRICT in, float* HWY_RESTRICT out) {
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
  // If a block's keys are split among tasks: where this one leaves its Sums. The first task leaves
  // one for all its spans, and each later one leaves one for each span, after those before it.
  float* sums = nullptr;
  // For the first of those tasks, the number of spans that the others have.
  int64_t later_spans = 0;
};

// A softmax of some keys for each row. Its weights are exp(score - peak).
struct Sums {
  static int64_t Floats(const PagedHeads& cache, int64_t rows) {
    return rows * cache.ValueStride() + 2 * RoundUp(rows, kKeyGroup);
  }
  Sums(const PagedHeads& cache, int64_t row_count, float* memory)
      : rows(row_count),
        width(cache.ValueStride()),
        values(memory),
        peaks(values + rows * width),
        weights(peaks + RoundUp(rows, kKeyGroup)) {}

  // Adds the keys of `other`. A row that sees none of them keeps its bits.
  void Merge(const Sums& other) const {
    const hn::ScalableTag<float> d;
    HWY_ALIGN float factors[2][RoundUp(kBlockRows, kKeyGroup)];
    for (int64_t row = 0; row < rows; row += kLanes) {
      const auto own = hn::Load(d, peaks + row);
      const auto added = hn::Load(d, other.peaks + row);
      const auto peak = hn::Max(own, added);
      const auto base = hn::IfThenZeroElse(hn::Eq(peak, hn::Set(d, kMinusInfinity)), peak);
      hn::Store(peak, d, peaks + row);
      hn::Store(FastExp(d, hn::Sub(own, base)), d, factors[0] + row);
      hn::Store(FastExp(d, hn::Sub(added, base)), d, factors[1] + row);
    }
    const auto blend = [&](float* to, auto own, const float* from, auto added) HWY_ATTR {
      hn::Store(hn::MulAdd(hn::Load(d, from), added, hn::Mul(hn::Load(d, to), own)), d, to);
    };
    for (int64_t row = 0; row < rows; row += kLanes) {
      blend(weights + row, hn::Load(d, factors[0] + row), other.weights + row,
            hn::Load(d, factors[1] + row));
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = row * width; i < (row + 1) * width; i += kLanes) {
        blend(values + i, hn::Set(d, factors[0][row]), other.values + i,
              hn::Set(d, factors[1][row]));
      }
    }
  }

  int64_t rows;
  int64_t width;
  // The weighted values, [rows, width], and each row's peak and sum of weights.
  float* values;
  float* peaks;
  float* weights;
};

class Block {
 public:
  static int64_t ScratchFloats(const PagedHeads& cache) {
    return kBlockRows * (kSpanKeys + RoundUp(cache.key_size, kKeyGroup));
  }

  Block(const PagedAttentionArgs& args, const Task& task, float* scratch)
      : args_(args),
        cache_(args.cache),
        head_(task.head),
        row_count_(task.rows),
        group_(args.query_heads / cache_.heads),
        pages_(args.tokens[task.first_row / group_].pages),
        scores_(scratch),
        queries_(scratch + kBlockRows * kSpanKeys) {
    const int64_t size = cache_.key_size;
    int64_t token = task.first_row / group_;
    int64_t member = task.first_row % group_;
    for (int64_t row = 0; row < row_count_; ++row) {
      const int64_t head = head_ * group_ + member;
      PrepareHead(args_, token, args_.query_norm, args_.scale,
                  args_.query.data + token * args_.query.stride + head * size,
                  queries_ + row * size);
      const VisibleKeys& keys = args_.tokens[token];
      rows_[row] = {keys.begin, keys.end,
                    keys.bias != nullptr ? keys.bias + head * keys.bias_head_stride : nullptr};
      if (++member == group_) member = 0, ++token;
    }
  }

  // Computes the sums for keys of one span. `next` is what the thread will probably read after
  // them, as a prefetch hint.
  void RunSpan(int64_t begin, int64_t end, const Sums& sums, const float* next) const {
    const int64_t count = RoundUp(end - begin, kKeyGroup);
    Score(begin, end);
    std::fill(sums.peaks, sums.weights + RoundUp(row_count_, kKeyGroup), 0.0f);
    // Taking all the rows through one step before the next lets their long chains of dependent
    // instructions overlap.
    for (int64_t row = 0; row < row_count_; ++row) Mask(row, begin, end);
    for (int64_t row = 0; row < row_count_; ++row) {
      sums.peaks[row] = RowPeak(scores_ + row * kSpanKeys, count);
    }
    for (int64_t row = 0; row < row_count_; ++row) {
      float* scores = scores_ + row * kSpanKeys;
      const float base = sums.peaks[row] == kMinusInfinity ? 0 : sums.peaks[row];
      sums.weights[row] = SumOfExponentials(scores, count, base, scores);
    }
    Weigh(begin, end, sums.values, next);
  }

 private:
  struct Row {
    int64_t begin;
    int64_t end;
    const float* bias;
  };

  static int64_t EndOfPage(int64_t key) { return key - key % kPageTokens + kPageTokens; }
  const float* Key(int64_t key) const { return KeyAt(cache_, pages_, head_, key); }
  const float* Value(int64_t key) const { return ValueAt(cache_, pages_, head_, key); }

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
                     row_count_, last - key);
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

  void Weigh(int64_t begin, int64_t end, float* values, const float* after) const {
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
                      .c = values + column,
                      .c_stride = width,
                      .accumulates = first > begin,
                      .ahead = next + column * (last - first)},
                     row_count_, width - column);
      }
    }
  }

  const PagedAttentionArgs& args_;
  const PagedHeads& cache_;
  int64_t head_;
  int64_t row_count_;
  int64_t group_;
  float* const* pages_;
  // [rows, kSpanKeys] and [rows, key_size].
  float* scores_;
  float* queries_;
  Row rows_[kBlockRows];
};

}  // namespace onnxd::simd::HWY_NAMESPACE::paged
HWY_AFTER_NAMESPACE();

#endif
