// K is cut into thirds. The first two are paired, and the last is multiplied as usual, so each
// step takes two FMAs and two additions for three terms.
//
// Adding an activation to a weight loses the bits of the smaller one. So each row of A and each
// column of B is first copied, and scaled by a power of two to a root mean square near 1. The error
// is then proportional to the product of their norms. Where a row's results are small beside that
// product, the row is multiplied again without pairs. Weights that count, select or filter are
// never paired.
#include "engine/kernels/gemm/paired.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/gemm/gemm_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/paired.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// With 16 registers, the tiles are too small to gain.
#if HWY_TARGET <= HWY_AVX3

using namespace gemm;
using enum WeightType;

// Intel's 512-bit additions run on the FMA units.
bool HasSeparateAdders() { return __builtin_cpu_is("amd") != 0; }

constexpr int kTileRows = 8;
// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
constexpr int64_t kRowStride = kMaxPairedK + kLanes;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Mean squares beyond these get the scale of the bound, which keeps products of scales finite.
constexpr float kLeastMeanSquare = 0x1p-80f;
constexpr float kMostMeanSquare = 0x1p80f;

// Unrelated vectors of scaled values have an inner product near sqrt(K). One of a row's results in
// each panel must reach this fraction of it.
constexpr float kLeastResult = 1.0f / 16;

// The power of two that is nearest to the root of `mean_square`.
template <class AnyD>
HWY_INLINE hn::Vec<AnyD> NearestRoot(AnyD d, hn::Vec<AnyD> mean_square) {
  const hn::RebindToUnsigned<AnyD> words;
  // In this order of operands, NaN becomes the upper bound.
  const auto bounded =
      hn::Max(hn::Min(mean_square, hn::Set(d, kMostMeanSquare)), hn::Set(d, kLeastMeanSquare));
  const auto doubled = hn::Add(hn::BitCast(words, bounded), hn::Set(words, 128U << 23));
  return hn::BitCast(d, hn::ShiftLeft<23>(hn::ShiftRight<24>(doubled)));
}

HWY_INLINE V InverseOfPowerOfTwo(V power) {
  const hn::RebindToUnsigned<D> words;
  return hn::BitCast(D(), hn::Sub(hn::Set(words, 254U << 23), hn::BitCast(words, power)));
}

struct ScaledRow {
  HWY_ALIGN float values[kMaxPairedK];
  // Minus the sum of the products of the row's pairs.
  float start;
  // What the row's results are multiplied by.
  float factor;
};
static_assert(sizeof(ScaledRow) == kRowStride * sizeof(float));

struct ScaledPanel {
  // Rows i, K / 3 + i and 2 * (K / 3) + i for each step i, and then the rows that are left.
  HWY_ALIGN float values[kMaxPairedK * kWidth];
  // As in ScaledRow, for each column.
  HWY_ALIGN float start[kWidth];
  HWY_ALIGN float factor[kWidth];
  // The size that one of a row's results must reach, before the row's factor is applied.
  float least;
  // If false, all the rows are multiplied without pairs.
  bool may_pair;
};

// Whether a column needs the accuracy of a plain loop, judging by the sums of its squares and of
// the products of its pairs. With whole numbers, a model may rely on exact results. And if the
// weights of each pair are never both large, the column picks out a few inputs, as in a filter
// bank: the inputs that it ignores must add no error, however large they are.
HWY_INLINE hn::Mask<D> NeedsPlainLoop(V squares, V pairs) {
  const D d;
  const auto is_whole = hn::Eq(squares, hn::Round(squares));
  const auto is_selective = hn::Le(hn::Abs(pairs), hn::Mul(squares, hn::Set(d, 0x1p-22f)));
  return hn::And(hn::Or(is_whole, is_selective), hn::Gt(squares, hn::Zero(d)));
}

// `from` may be the row's own values.
HWY_INLINE void ScaleRow(const float* from, int64_t k, float alpha, ScaledRow& row) {
  const D d;
  const int64_t third = k / 3;
  V squares = hn::Zero(d);
  V more_squares = hn::Zero(d);
  V pairs = hn::Zero(d);
  int64_t i = 0;
  for (; i + 2 * kLanes <= k; i += 2 * kLanes) {
    const V first = hn::LoadU(d, from + i);
    const V second = hn::LoadU(d, from + i + kLanes);
    squares = hn::MulAdd(first, first, squares);
    more_squares = hn::MulAdd(second, second, more_squares);
  }
  for (; i < k; i += kLanes) {
    const V some = hn::LoadN(d, from + i, k - i);
    squares = hn::MulAdd(some, some, squares);
  }
  for (i = 0; i + kLanes <= third; i += kLanes) {
    pairs = hn::MulAdd(hn::LoadU(d, from + i), hn::LoadU(d, from + third + i), pairs);
  }
  pairs = hn::MulAdd(hn::LoadN(d, from + i, third - i), hn::LoadN(d, from + third + i, third - i),
                     pairs);
  const V mean_square = hn::Mul(hn::SumOfLanes(d, hn::Add(squares, more_squares)),
                                hn::Set(d, 1 / static_cast<float>(k)));
  const V root = NearestRoot(d, mean_square);
  const V scale = InverseOfPowerOfTwo(root);
  for (i = 0; i + kLanes <= k; i += kLanes) {
    hn::Store(hn::Mul(hn::LoadU(d, from + i), scale), d, row.values + i);
  }
  if (i < k) hn::Store(hn::Mul(hn::LoadN(d, from + i, k - i), scale), d, row.values + i);
  row.start = -hn::ReduceSum(d, pairs) * hn::GetLane(scale) * hn::GetLane(scale);
  row.factor = hn::GetLane(root) * alpha;
  const float size = hn::GetLane(mean_square);
  if (HWY_LIKELY(size > 0 && size <= kMostMeanSquare)) return;
  // NaN sends the row to the plain loop. A row of zeros is common and need not go there: its sums
  // are made large enough to pass, and multiplied by 0.
  auto is_zero = hn::Eq(mean_square, hn::Zero(d));
  for (i = 0; i < k; i += kLanes) {
    is_zero = hn::And(is_zero, hn::Eq(hn::Load(d, row.values + i), hn::Zero(d)));
  }
  row.start = hn::AllTrue(d, is_zero) ? 0x1p20f : kNan;
  if (hn::AllTrue(d, is_zero)) row.factor *= 0;
}

void ScaleRows(const GemmArgs& args, ScaledRow* rows) {
  const D d;
  const int64_t k = args.b.k;
  const int64_t length = k / std::ssize(args.segments);
  const bool gathers = args.segments.size() > 1;
  for (int64_t r = 0; r < args.rows && gathers; ++r) {
    float* to = rows[r].values;
    for (const int64_t segment : args.segments) {
      const float* from = RowOfA(args, r) + segment;
      for (int64_t i = 0; i < length; i += kLanes) {
        hn::StoreN(hn::LoadN(d, from + i, length - i), d, to + i, length - i);
      }
      to += length;
    }
  }
  for (int64_t r = 0; r < args.rows; ++r) {
    const float* later = RowOfA(args, std::min(r + 4, args.rows - 1)) + args.segments[0];
    for (int64_t i = 0; i < k && !gathers; i += kLanes) __builtin_prefetch(later + i);
    ScaleRow(gathers ? rows[r].values : RowOfA(args, r) + args.segments[0], k, args.epilogue.alpha,
             rows[r]);
  }
}

template <WeightType kType>
void ScalePanel(const float* from, int64_t k, ScaledPanel& panel) {
  const D d;
  const int64_t third = k / 3;
  V squares[3][2];
  ForEach(squares, [&](V& sum, int, int) HWY_ATTR { sum = hn::Zero(d); });
  V pairs[2] = {hn::Zero(d), hn::Zero(d)};
  float* to = panel.values;
  const auto copy = [&](int64_t row, V(&weights)[2], V(&sums)[2]) HWY_ATTR {
    LoadPanelRow<kType>(from + row * RowFloats(kType), weights[0], weights[1]);
    StorePanelRow<kFloat32>(weights[0], weights[1], std::exchange(to, to + kWidth));
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) sums[v] =
        hn::MulAdd(weights[v], weights[v], sums[v]);
  };
  V weights[3][2];
  for (int64_t i = 0; i < third; ++i) {
    ONNXD_UNROLLED for (int j = 0; j < 3; ++j) copy(j * third + i, weights[j], squares[j]);
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      pairs[v] = hn::MulAdd(weights[0][v], weights[1][v], pairs[v]);
    }
  }
  for (int64_t i = 3 * third; i < k; ++i) copy(i, weights[0], squares[0]);

  V scales[2];
  V largest = hn::Zero(d);
  panel.may_pair = true;
  ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
    const V all_squares = hn::Add(hn::Add(squares[0][v], squares[1][v]), squares[2][v]);
    const V mean_square = hn::Mul(all_squares, hn::Set(d, 1 / static_cast<float>(k)));
    const V root = NearestRoot(d, mean_square);
    scales[v] = InverseOfPowerOfTwo(root);
    hn::Store(root, d, panel.factor + v * kLanes);
    hn::Store(hn::Neg(hn::Mul(hn::Mul(pairs[v], scales[v]), scales[v])), d,
              panel.start + v * kLanes);
    largest = hn::Max(largest, root);
    panel.may_pair &= hn::AllTrue(d, hn::Le(mean_square, hn::Set(d, kMostMeanSquare))) &&
                      hn::AllFalse(d, NeedsPlainLoop(all_squares, pairs[v]));
  }
  panel.least = kLeastResult * std::sqrt(static_cast<float>(k)) * hn::ReduceMax(d, largest);
  for (float* row = panel.values; row != to; row += kWidth) {
    StorePanelRow<kFloat32>(hn::Mul(hn::Load(d, row), scales[0]),
                            hn::Mul(hn::Load(d, row + kLanes), scales[1]), row);
  }
}

struct Tile {
  const ScaledRow* rows;
  const ScaledPanel* panel;
  int64_t k;
  int64_t columns;
  TileOutput out;
  // The two halves of the next panel are prefetched, `fetch_step` bytes of each in every step.
  const char* fetch;
  int64_t fetch_step;
  int64_t half_bytes;
};

// Inline assembly keeps GCC from reordering the loop, after which it runs out of registers.
HWY_INLINE void AddProduct(V a, V b, V& sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
}

HWY_INLINE V Plus(V a, V b) {
  auto sum = a.raw;
  asm volatile("vaddps %2, %1, %0" : "=v"(sum) : "v"(a.raw), "v"(b.raw));
  return V{sum};
}

// Adds the terms of one step along K. `a` points into the tile's first row.
template <int kRows>
HWY_INLINE void AddTerms(const float* a, const float* b, V (&sums)[kRows][2]) {
  const D d;
  const V weights[2] = {hn::Load(d, b), hn::Load(d, b + kLanes)};
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const V value = hn::Set(d, a[r * kRowStride]);
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) AddProduct(value, weights[v], sums[r][v]);
  }
}

// The same for two steps, with half the multiplications.
template <int kRows>
HWY_INLINE void AddPairs(const float* a0, const float* a1, const float* b, V (&sums)[kRows][2]) {
  const D d;
  const V b0[2] = {hn::Load(d, b), hn::Load(d, b + kLanes)};
  const V b1[2] = {hn::Load(d, b + kWidth), hn::Load(d, b + kWidth + kLanes)};
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const V first = hn::Set(d, a0[r * kRowStride]);
    const V second = hn::Set(d, a1[r * kRowStride]);
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      AddProduct(Plus(first, b1[v]), Plus(second, b0[v]), sums[r][v]);
    }
  }
}

// With kPairs, stores the rows whose results are accurate, and returns a bit for each of the
// others. Without, stores the rows that have a bit in `wanted`.
template <int kRows, bool kPairs>
HWY_INLINE uint32_t StoreRows(V (&sums)[kRows][2], const Tile& tile, uint32_t wanted) {
  const D d;
  const TileOutput out = tile.out;
  const ScaledRow* const rows = tile.rows;
  const auto in_right = hn::FirstN(d, std::max<int64_t>(tile.columns - kLanes, 0));
  const decltype(in_right) inside[2] = {hn::FirstN(d, tile.columns), in_right};
  const float* biases = out.epilogue.bias != nullptr ? out.epilogue.bias : kZeros;
  const V bias[2] = {hn::MaskedLoad(inside[0], d, biases),
                     hn::MaskedLoad(inside[1], d, biases + kLanes)};
  const V factor[2] = {hn::Load(d, tile.panel->factor), hn::Load(d, tile.panel->factor + kLanes)};
  const V least = hn::Set(d, tile.panel->least);
  const V low = hn::Set(d, out.low);
  const V high = hn::Set(d, out.high);
  uint32_t left = 0;
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const V results[2] = {hn::Mul(sums[r][0], factor[0]), hn::Mul(sums[r][1], factor[1])};
    const V largest = hn::Max(hn::Abs(results[0]), hn::Abs(results[1]));
    if (HWY_UNLIKELY(kPairs ? hn::AllFalse(d, hn::Ge(largest, least)) : (wanted >> r & 1) == 0)) {
      left |= 1U << r;
      continue;
    }
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      V value = hn::MulAdd(results[v], hn::Set(d, rows[r].factor), bias[v]);
      if (out.epilogue.residual != nullptr) {
        const float* residual = out.epilogue.residual + r * out.epilogue.residual_stride;
        value = hn::Add(value, hn::MaskedLoad(inside[v], d, residual + v * kLanes));
      }
      hn::BlendedStore(Between(value, low, high), inside[v], d,
                       out.c + r * out.c_stride + v * kLanes);
    }
  }
  return left;
}

template <int kRows, bool kPairs>
HWY_NOINLINE uint32_t MultiplyTile(const Tile& tile, uint32_t wanted) {
  const D d;
  const TileOutput& out = tile.out;
  V sums[kRows][2];
  ForEach(sums, [&](V& sum, int r, int v) HWY_ATTR {
    sum = kPairs
              ? hn::Add(hn::Set(d, tile.rows[r].start), hn::Load(d, tile.panel->start + v * kLanes))
              : hn::Zero(d);
    __builtin_prefetch(out.c + r * out.c_stride + v * kLanes);
    if (out.epilogue.residual == nullptr) return;
    __builtin_prefetch(out.epilogue.residual + r * out.epilogue.residual_stride + v * kLanes);
  });
  const int64_t third = tile.k / 3;
  const float* a = tile.rows->values;
  const float* b = tile.panel->values;
  const char* fetch = tile.fetch;
  const int64_t fetch_step = tile.fetch_step;
  const int64_t half_bytes = tile.half_bytes;
  ONNXD_ROLLED for (int64_t i = 0; i < third; ++i, b += 3 * kWidth, fetch += fetch_step) {
    if constexpr (kPairs) {
      __builtin_prefetch(fetch, 0, 2);
      __builtin_prefetch(fetch + half_bytes, 0, 2);
      AddPairs(a + i, a + third + i, b, sums);
    } else {
      AddTerms(a + i, b, sums);
      AddTerms(a + third + i, b + kWidth, sums);
    }
    AddTerms(a + 2 * third + i, b + 2 * kWidth, sums);
  }
  ONNXD_ROLLED for (int64_t i = 3 * third; i < tile.k; ++i, b += kWidth) AddTerms(a + i, b, sums);
  asm volatile("" ::: "memory");  // Keeps the epilogue's operands out of the loop's registers.
  return StoreRows<kRows, kPairs>(sums, tile, wanted);
}

template <bool kPairs, int... kIndex>
constexpr auto KernelsOf(std::integer_sequence<int, kIndex...>) {
  return std::array{MultiplyTile<kIndex + 1, kPairs>...};
}

template <bool kPairs>
constexpr auto kKernels = KernelsOf<kPairs>(std::make_integer_sequence<int, kTileRows>());

void MultiplyInPairs(const GemmArgs& args) {
  ScaledRow rows[kMaxPairedRows];
  ScaledPanel panel;
  ScaleRows(args, rows);
  const PackedB& b = args.b;
  const auto scale_panel = b.format.type == kBFloat16  ? ScalePanel<kBFloat16>
                           : b.format.type == kFloat16 ? ScalePanel<kFloat16>
                                                       : ScalePanel<kFloat32>;
  const RowTiles tiles(args.rows, kTileRows);
  const int64_t half_row_bytes = RowFloats(b.format.type) * sizeof(float) / 2;
  Tile tile = {.panel = &panel,
               .k = b.k,
               .out = TileOutput(args),
               .fetch_step = CeilDiv(3 * half_row_bytes, tiles.count),
               .half_bytes = b.k * half_row_bytes};
  const float* weights = b.data;
  for (int64_t column = 0; column < b.columns; column += kWidth) {
    scale_panel(std::exchange(weights, weights + b.panel_stride), b.k, panel);
    const bool is_last = column + kWidth >= b.columns;
    tile.fetch =
        reinterpret_cast<const char*>(is_last && args.next_b != nullptr ? args.next_b : weights);
    tile.rows = rows;
    tile.columns = std::min(kWidth, b.columns - column);
    for (int64_t i = 0; i < tiles.count; ++i) {
      const int64_t height = tiles.Rows(i);
      const uint32_t left = panel.may_pair ? kKernels<true>[height - 1](tile, 0) : ~0U;
      if (left != 0) kKernels<false>[height - 1](tile, left);
      tile.rows += height;
      tile.fetch += b.k / 3 * tile.fetch_step;
      tile.out.Advance(height, 0);
    }
    SweepActivation(args, 0, args.rows, column, tile.columns);
    tile.out.Advance(-args.rows, kWidth);
  }
}

#else

bool HasSeparateAdders() { return false; }
void MultiplyInPairs(const GemmArgs& args) { MultiplyPanelByPanel(args); }

#endif

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(HasSeparateAdders);
HWY_EXPORT(MultiplyInPairs);

double PairedCost(const GemmArgs& args) {
  const int64_t length = args.b.k / std::max<int64_t>(std::ssize(args.segments), 1);
  if (args.rows == 0 || args.b.columns == 0 || length < 32 ||
      !HWY_DYNAMIC_DISPATCH(HasSeparateAdders)()) {
    return std::numeric_limits<double>::infinity();
  }
  // The inner loop, and then scaling B, scaling A, and each tile's epilogue.
  const auto k = static_cast<double>(std::min(args.b.k, kMaxPairedK));
  return 0.75 + (4 + k / 36) / std::min(args.rows, kMaxPairedRows) +
         (9 + 150 / k) / args.b.columns + 5 / k;
}

void MultiplyPaired(const GemmArgs& args) { HWY_DYNAMIC_DISPATCH(MultiplyInPairs)(args); }

}  // namespace onnxd::simd
#endif
