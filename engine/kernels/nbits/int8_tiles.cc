// Block-quantized weights times activations that are rounded to int8. Each lane of a vector sums
// one column, so no sum is ever reduced across lanes. The integer sums are exact, and every method
// scales and adds them in the same order.
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "engine/kernels/nbits/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/nbits/int8_tiles.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "engine/kernels/nbits/group_sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace nbits;

// Rounds kSize values. `offset` is what each code lacks, compared with code - zero point.
template <int kSize>
HWY_INLINE void QuantizeGroup(const float* from, int bits, int offset, Int8Group& group) {
  const hn::CappedTag<float, kSize / 2> d;
  const hn::RebindToSigned<decltype(d)> ints;
  const hn::Rebind<int8_t, decltype(d)> bytes;
  constexpr int kStep = hn::MaxLanes(d);
  // As integers, the magnitudes keep their order, and NaN is the largest.
  auto peaks = hn::Zero(ints);
  ONNXD_UNROLLED for (int i = 0; i < kSize; i += kStep) {
    peaks = hn::Max(peaks, hn::BitCast(ints, hn::Abs(hn::LoadU(d, from + i))));
  }
  const auto peak = hwy::BitCastScalar<float>(hn::ReduceMax(ints, peaks));
  if (HWY_UNLIKELY(!std::isfinite(peak))) {
    group = {.scale = std::numeric_limits<float>::quiet_NaN()};
    return;
  }
  // Below this, the factor would overflow.
  constexpr float kLeastPeak = 0x1p-120f;
  const auto factor = hn::Set(d, 127 / std::max(peak, kLeastPeak));
  auto sums = hn::Zero(ints);
  const auto round = [&](auto values, int position) HWY_ATTR {
    const auto rounded = hn::NearestInt(hn::Mul(values, factor));
    sums = hn::Add(sums, rounded);
    hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, group.values + position);
  };
  ONNXD_UNROLLED for (int i = 0; i < kSize; i += 2 * kStep) {
    const auto low = hn::LoadU(d, from + i);
    const auto high = hn::LoadU(d, from + i + kStep);
    if (bits == 4) {
      round(hn::ConcatEven(d, high, low), i / 2);
      round(hn::ConcatOdd(d, high, low), Int8Group::kMaxSize / 2 + i / 2);
    } else {
      round(low, i);
      round(high, i + kStep);
    }
  }
  const int32_t sum = hn::ReduceSum(ints, sums);
  // A scale of 0 keeps groups of zeros clear of subnormal products, which are slow.
  group.scale = peak == 0 ? 0 : std::max(peak, kLeastPeak) / 127;
  group.start = offset * sum;
  group.sum = static_cast<float>(sum);
}

template <int kSize>
void QuantizeTiles(const NBitsArgs& args, int64_t first_row, int64_t rows, Int8Group* groups) {
  const int64_t k = args.b->k;
  const int bits = args.b->bits;
  const int offset =
      (SignsCodes(args.method, bits) ? 128 : 0) - (args.b->has_zeros ? 0 : args.b->default_zero());
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    const int64_t tile_row = row / kTileRows * kTileRows;
    const int64_t height = std::min<int64_t>(kTileRows, args.rows - tile_row);
    Int8Group* const first = groups + tile_row * CeilDiv(k, kSize) + (row - tile_row);
    Int8Group* group = first;
    const float* a = args.a + row * k;
    int64_t i = 0;
    for (; i + kSize <= k; i += kSize, group += height) {
      QuantizeGroup<kSize>(a + i, bits, offset, *group);
    }
    if (i < k) {
      float padded[kSize] = {};
      std::copy(a + i, a + k, padded);
      QuantizeGroup<kSize>(padded, bits, offset, *group);
    }
    if (args.method != kMatrices || row % 2 == 0) continue;
    for (i = 0; i < k; i += kSize) PairRows(first + i / kSize * height - 1);
  }
}

void QuantizeRowsOnTarget(const NBitsArgs& args, int64_t first_row, int64_t rows,
                          Int8Group* groups) {
  (Int8Group::Size(*args.b) == 16 ? QuantizeTiles<16> : QuantizeTiles<32>)(args, first_row, rows,
                                                                           groups);
}

// Adds the products of one group of each row to `totals`, which is [kRows, kWidth].
template <Int8Method kMethod, int kBits, int kSize, int kRows>
HWY_INLINE void AddGroup(const PackedNBits& b, const std::byte* block, const std::byte*& words,
                         const Int8Group* a, float* totals) {
  Ints sums[kRows][2];
  SumGroup<kMethod, kBits, kSize, kRows>(words, a, sums);
  words += kWordRowBytes * kSize * kBits / 32;
  V scales[2];
  LoadParameters(b.scale_type, block, scales[0], scales[1]);
  const auto add_to_totals = [&](auto correct) HWY_ATTR __attribute__((always_inline)) {
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      // The totals stay in memory, which leaves the registers to the integer sums. Without this,
      // GCC loads them all early, and spills them.
      asm volatile("" : "+r"(totals), "+r"(a));
      ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
        float* total = totals + r * kWidth + v * kLanes;
        const V sum = correct(Sums<kMethod, kBits>::Finish(sums[r][v], a[r]), r, v);
        const V scale = hn::Mul(scales[v], hn::Set(D(), a[r].scale));
        hn::Store(hn::MulAdd(sum, scale, hn::Load(D(), total)), D(), total);
      }
    }
  };
  if (!b.has_zeros) return add_to_totals([](V sum, int, int) HWY_ATTR { return sum; });
  V zeros[2];
  LoadParameters(b.zero_type, block + b.zeros_offset, zeros[0], zeros[1]);
  // This is exact, since all the terms are whole numbers below 2^24.
  add_to_totals([&](V sum, int r, int v)
                    HWY_ATTR { return hn::NegMulAdd(zeros[v], hn::Set(D(), a[r].sum), sum); });
}

template <Int8Method kMethod, int kBits, int kSize, int kRows>
HWY_NOINLINE void MultiplyTile(const NBitsArgs& args, const Int8Group* a, int64_t row,
                               int64_t panel) {
  const PackedNBits& b = *args.b;
  HWY_ALIGN float totals[kRows * kWidth];
  for (int64_t n = 0; n < kWidth; n += kLanes) {
    const V bias = LoadColumns(args.bias, panel * kWidth + n, b.columns);
    for (int r = 0; r < kRows; ++r) hn::Store(bias, D(), totals + r * kWidth + n);
  }
  const std::byte* block = b.Panel(panel);
  for (int64_t k = 0; k < b.k; block += b.block_bytes) {
    PrefetchAhead<kWordRowBytes>(block);
    const std::byte* words = block + b.codes_offset;
    for (const int64_t end = std::min(b.k, k + b.block_size); k < end; k += kSize, a += kRows) {
      AddGroup<kMethod, kBits, kSize, kRows>(b, block, words, a, totals);
    }
  }
  StoreTile(args, args.residual, totals, row, kRows, panel * kWidth, kWidth);
}

template <Int8Method kMethod, int kBits, int kSize, int... kIndex>
void MultiplyPanels(const NBitsBlock& block, const Int8Group* groups,
                    std::integer_sequence<int, kIndex...>) {
  static constexpr std::array kTiles = {MultiplyTile<kMethod, kBits, kSize, kIndex + 1>...};
  const int64_t row_groups = Int8Group::CountInRow(*block.args.b);
  const int64_t end_row = block.first_row + block.rows;
  for (int64_t panel = block.first_panel; panel < block.end_panel; ++panel) {
    for (int64_t row = block.first_row; row < end_row; row += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, end_row - row);
      kTiles[rows - 1](block.args, groups + row * row_groups, row, panel);
    }
  }
}

template <Int8Method kMethod, int kSize>
void MultiplyWith(const NBitsBlock& block, const Int8Group* groups) {
  constexpr auto kHeights = std::make_integer_sequence<int, kTileRows>();
  block.args.b->bits == 4 ? MultiplyPanels<kMethod, 4, kSize>(block, groups, kHeights)
                          : MultiplyPanels<kMethod, 8, kSize>(block, groups, kHeights);
}

void MultiplyInt8RowsOnTarget(const NBitsBlock& block, const Int8Group* groups) {
  const bool is_short = Int8Group::Size(*block.args.b) == 16;
#if HWY_TARGET_IS_NEON
  if (block.args.method == kMatrices) {
    return (is_short ? MultiplyWith<kMatrices, 16> : MultiplyWith<kMatrices, 32>)(block, groups);
  }
#endif
  if constexpr (int8::kMayHaveDots) {
    if (block.args.method == kDots) {
      return (is_short ? MultiplyWith<kDots, 16> : MultiplyWith<kDots, 32>)(block, groups);
    }
  }
  (is_short ? MultiplyWith<kPairs, 16> : MultiplyWith<kPairs, 32>)(block, groups);
}

int64_t GetTileRows() { return kTileRows; }

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(GetTileRows);
HWY_EXPORT(QuantizeRowsOnTarget);
HWY_EXPORT(MultiplyInt8RowsOnTarget);

int64_t NBitsTileRows() { return HWY_DYNAMIC_DISPATCH(GetTileRows)(); }

void QuantizeRows(const NBitsArgs& args, int64_t first_row, int64_t rows, Int8Group* groups) {
  HWY_DYNAMIC_DISPATCH(QuantizeRowsOnTarget)(args, first_row, rows, groups);
}

void MultiplyInt8Rows(const NBitsBlock& block, const Int8Group* groups) {
  HWY_DYNAMIC_DISPATCH(MultiplyInt8RowsOnTarget)(block, groups);
}

}  // namespace onnxd::simd
#endif
