// K is cut into thirds. The first two are paired, and the last is multiplied as usual, so each
// step takes two FMAs and two additions for three terms.
//
// Adding an activation to a weight loses the bits of the smaller one. So each row of A is first
// copied, and scaled by a power of two to a root mean square near a unit that suits B. A panel of B
// is read in place if all its columns are near that unit, and is otherwise copied and scaled too.
// The error is then proportional to the product of the norms of a row and a column. Where a row's
// results are small beside that product, the row is multiplied again without pairs. So is a row in
// which a few values dwarf the rest. Weights that count, select or filter are never paired.
#include "engine/kernels/gemm/paired.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/gemm/gemm_tile.h"
#include "engine/kernels/gemm/paired_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/paired.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/loops-inl.h"
#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2

using namespace gemm;
using enum WeightType;

constexpr bool kHasAvx512 = HWY_TARGET <= HWY_AVX3;

// Intel's additions share ports with its FMAs, and AMD's cores before Zen 3 issue too few
// instructions in a cycle.
double InnerLoopCost() {
  const bool gains =
      __builtin_cpu_is("amd") && !__builtin_cpu_is("amdfam15h") && !__builtin_cpu_is("amdfam17h");
  return !gains ? 1 : kHasAvx512 ? 0.75 : 0.81;
}

constexpr std::span<const PairedKernel> kKernels =
    kHasAvx512 ? std::span<const PairedKernel>(kPairedKernelsAvx512) : kPairedKernelsAvx2;
constexpr int64_t kLineFloats = kAlignment / sizeof(float);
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
  alignas(kAlignment) float values[kMaxPairedK];
  // Minus the sum of the products of the row's pairs.
  float start;
  // What the row's results are multiplied by.
  float factor;
};
static_assert(sizeof(ScaledRow) == kPairedRowStride * sizeof(float));

// A panel whose columns have a root mean square near the unit.
struct ScaledPanel {
  // As in ScaledRow, for each column.
  HWY_ALIGN float start[kWidth];
  HWY_ALIGN float factor[kWidth];
  // The size that one of a row's results must reach, before the row's factor is applied.
  float least;
  // The packed weights, or `copy`.
  const float* values;
  alignas(kAlignment) float copy[kMaxPairedK * kWidth];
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

// Whether a few values of a scaled row dwarf most of its others, zeros aside. A column that ignores
// those few would get their rounding error, which its large neighbours would hide from StoreRows.
HWY_INLINE bool IsDominated(const float* values, int64_t k, float unit) {
  const D d;
  const auto count_above = [&](float bound, int64_t enough) HWY_ATTR {
    int64_t count = 0;
    for (int64_t i = 0; i < k && count < enough; i += kLanes) {
      count += hn::CountTrue(d, hn::Gt(hn::Abs(hn::Load(d, values + i)), hn::Set(d, bound)));
    }
    return count;
  };
  const int64_t large = count_above(unit / 64, k / 8);
  return large < k / 8 && count_above(0, k) > 8 * large;
}

// `from` may be the row's own values.
HWY_INLINE void ScaleRow(const float* from, int64_t k, float unit, float alpha, ScaledRow& row) {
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
  const V scale = hn::Mul(InverseOfPowerOfTwo(NearestRoot(d, mean_square)), hn::Set(d, unit));
  for (i = 0; i + kLanes <= k; i += kLanes) {
    hn::Store(hn::Mul(hn::LoadU(d, from + i), scale), d, row.values + i);
  }
  if (i < k) hn::Store(hn::Mul(hn::LoadN(d, from + i, k - i), scale), d, row.values + i);
  row.start = -hn::ReduceSum(d, pairs) * hn::GetLane(scale) * hn::GetLane(scale);
  row.factor = hn::GetLane(InverseOfPowerOfTwo(scale)) * alpha;
  const float size = hn::GetLane(mean_square);
  if (HWY_LIKELY(size > 0 && size <= kMostMeanSquare && !IsDominated(row.values, k, unit))) return;
  // NaN sends the row to the plain loop. A row of zeros is common and need not go there: its sums
  // are made large enough to pass, and multiplied by 0.
  auto is_zero = hn::Eq(mean_square, hn::Zero(d));
  for (i = 0; i < k; i += kLanes) {
    is_zero = hn::And(is_zero, hn::Eq(hn::Load(d, row.values + i), hn::Zero(d)));
  }
  row.start = hn::AllTrue(d, is_zero) ? 0x1p20f * unit * unit : kNan;
  if (hn::AllTrue(d, is_zero)) row.factor *= 0;
}

void ScaleRows(const GemmArgs& args, float unit, ScaledRow* rows) {
  const D d;
  const int64_t k = args.b.k;
  const int64_t length = k / std::ssize(args.segments);
  const bool gathers = args.segments.size() > 1;
  for (int64_t r = 0; r < args.rows && gathers; ++r) {
    float* to = rows[r].values;
    for (const int64_t segment : args.segments) {
      const float* from = RowOfA(args, r) + segment;
      // The last vector may spill into the next segment's place, or into the row's padding.
      ForVectors(length, [&](int64_t i, auto lanes)
                             HWY_ATTR { hn::StoreU(LoadSome(d, from + i, lanes), d, to + i); });
      to += length;
    }
  }
  for (int64_t r = 0; r < args.rows; ++r) {
    const float* later = RowOfA(args, std::min(r + 4, args.rows - 1)) + args.segments[0];
    for (int64_t i = 0; i < k && !gathers; i += kLineFloats) __builtin_prefetch(later + i);
    ScaleRow(gathers ? rows[r].values : RowOfA(args, r) + args.segments[0], k, unit,
             args.epilogue.alpha, rows[r]);
  }
}

// Writes two rows of sums: of each column's squares, and of the products of its pairs.
template <WeightType kType>
void SumPanel(const float* from, int64_t k, float* sums) {
  const D d;
  const int64_t third = k / 3;
  V squares[3][2];
  ForEach(squares, [&](V& sum, int, int) HWY_ATTR { sum = hn::Zero(d); });
  V pairs[2] = {hn::Zero(d), hn::Zero(d)};
  const auto add = [&](int64_t row, V(&weights)[2], V(&to)[2]) HWY_ATTR {
    LoadPanelRow<kType>(from + row * RowFloats(kType), weights[0], weights[1]);
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) to[v] = hn::MulAdd(weights[v], weights[v], to[v]);
  };
  V weights[3][2];
  for (int64_t i = 0; i < third; ++i) {
    ONNXD_UNROLLED for (int j = 0; j < 3; ++j) add(j * third + i, weights[j], squares[j]);
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      pairs[v] = hn::MulAdd(weights[0][v], weights[1][v], pairs[v]);
    }
  }
  for (int64_t i = 3 * third; i < k; ++i) add(i, weights[0], squares[0]);
  ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
    hn::StoreU(hn::Add(hn::Add(squares[0][v], squares[1][v]), squares[2][v]), d, sums + v * kLanes);
    hn::StoreU(pairs[v], d, sums + kWidth + v * kLanes);
  }
}

void SumPanelOfType(WeightType type, const float* from, int64_t k, float* sums) {
  if (type == kBFloat16) return SumPanel<kBFloat16>(from, k, sums);
  if (type == kFloat16) return SumPanel<kFloat16>(from, k, sums);
  SumPanel<kFloat32>(from, k, sums);
}

template <WeightType kType>
void CopyPanel(const float* from, int64_t k, const V (&scales)[2], float* to) {
  const V left_scale = scales[0];
  const V right_scale = scales[1];
  for (; k > 0; --k, from += RowFloats(kType), to += kWidth) {
    V left;
    V right;
    LoadPanelRow<kType>(from, left, right);
    StorePanelRow<kFloat32>(hn::Mul(left, left_scale), hn::Mul(right, right_scale), to);
  }
}

// Prepares panel `index` of `b`, or returns false if it must not be paired.
bool ScalePanel(const PackedB& b, int64_t index, ScaledPanel& panel) {
  const D d;
  const WeightType type = b.format.type;
  const float* weights = b.data + index * b.panel_stride;
  const float* sums = b.sums.data + index * b.sums.panel_stride;
  float measured[2 * kWidth];
  if (b.sums.data == nullptr) {
    SumPanelOfType(type, weights, b.k, measured);
    sums = measured;
  }
  const float* next_sums = sums + b.sums.panel_stride;
  for (int64_t i = 0; i < 2 * kWidth; i += kLineFloats) __builtin_prefetch(next_sums + i);

  V pairs[2];
  V mean_squares[2];
  ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
    const V squares = hn::LoadU(d, sums + v * kLanes);
    pairs[v] = hn::LoadU(d, sums + kWidth + v * kLanes);
    mean_squares[v] = hn::Mul(squares, hn::Set(d, 1 / static_cast<float>(b.k)));
    if (!hn::AllTrue(d, hn::Le(mean_squares[v], hn::Set(d, kMostMeanSquare))) ||
        !hn::AllFalse(d, NeedsPlainLoop(squares, pairs[v]))) {
      return false;
    }
  }
  const float unit = b.sums.unit;
  const float smallest = hn::ReduceMin(d, hn::Min(mean_squares[0], mean_squares[1]));
  const float largest = hn::ReduceMax(d, hn::Max(mean_squares[0], mean_squares[1]));
  const bool in_place =
      type == kFloat32 && b.sums.IsNearUnit(smallest) && b.sums.IsNearUnit(largest);
  V scales[2];
  ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
    const V inverse_root = InverseOfPowerOfTwo(NearestRoot(d, mean_squares[v]));
    scales[v] = in_place ? hn::Set(d, 1.0f) : hn::Mul(inverse_root, hn::Set(d, unit));
    hn::Store(InverseOfPowerOfTwo(scales[v]), d, panel.factor + v * kLanes);
    hn::Store(hn::Neg(hn::Mul(hn::Mul(pairs[v], scales[v]), scales[v])), d,
              panel.start + v * kLanes);
  }
  // The size of the terms of the column with the largest error.
  const float term = in_place ? (unit * unit + largest) / 2
                              : unit * hn::GetLane(NearestRoot(d, hn::Set(d, largest)));
  panel.least = kLeastResult * std::sqrt(static_cast<float>(b.k)) * term;
  panel.values = in_place ? weights : panel.copy;
  if (in_place) return true;
  (type == kBFloat16  ? CopyPanel<kBFloat16>
   : type == kFloat16 ? CopyPanel<kFloat16>
                      : CopyPanel<kFloat32>)(weights, b.k, scales, panel.copy);
  return true;
}

// Finishes and stores the rows whose sums are accurate, and returns a bit for each of the others.
HWY_INLINE uint32_t StoreRows(const float* sums, std::span<const ScaledRow> rows,
                              const ScaledPanel& panel, const TileOutput& out) {
  const D d;
  const float* biases = out.epilogue.bias != nullptr ? out.epilogue.bias : kZeros;
  const V bias[2] = {hn::LoadU(d, biases), hn::LoadU(d, biases + kLanes)};
  const V start[2] = {hn::Load(d, panel.start), hn::Load(d, panel.start + kLanes)};
  const V factor[2] = {hn::Load(d, panel.factor), hn::Load(d, panel.factor + kLanes)};
  const V least = hn::Set(d, panel.least);
  const bool clamps = out.epilogue.activation.is_clamp();
  const float* const residual = out.epilogue.residual;
  const int64_t residual_stride = out.epilogue.residual_stride;
  float* const c = out.c;
  const int64_t c_stride = out.c_stride;
  uint32_t left = 0;
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    V results[2];
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      const V sum = hn::Add(hn::Load(d, sums + r * kWidth + v * kLanes), hn::Set(d, rows[r].start));
      results[v] = hn::Mul(hn::Add(sum, start[v]), factor[v]);
    }
    const V largest = hn::Max(hn::Abs(results[0]), hn::Abs(results[1]));
    if (HWY_UNLIKELY(hn::AllFalse(d, hn::Ge(largest, least)))) {
      left |= 1U << r;
      continue;
    }
    const V row_factor = hn::Set(d, rows[r].factor);
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      V value = hn::MulAdd(results[v], row_factor, bias[v]);
      if (residual != nullptr) {
        value = hn::Add(value, hn::LoadU(d, residual + r * residual_stride + v * kLanes));
      }
      if (clamps) value = Between(value, hn::Set(d, out.low), hn::Set(d, out.high));
      hn::StoreU(value, d, c + r * c_stride + v * kLanes);
    }
  }
  return left;
}

HWY_INLINE void PrefetchRows(const float* first, int64_t stride, int64_t rows) {
  for (; rows > 0; --rows, first += stride) {
    ONNXD_UNROLLED for (int64_t i = 0; i < kWidth; i += kLineFloats) __builtin_prefetch(first + i);
  }
}

// Runs the dense kernel on a part of one panel, but leaves out an activation that needs a sweep.
// Two tiles at a time need no stack for upcast weights.
HWY_NOINLINE void MultiplyWithoutPairs(const GemmArgs& args, int64_t row, int64_t rows,
                                       int64_t column) {
  GemmArgs panel = args.Columns(column, std::min(kWidth, args.b.columns - column));
  panel.next_b = nullptr;
  if (panel.epilogue.activation.needs_sweep()) panel.epilogue.activation = Activation();
  const int64_t step = 2 * TileRows();
  for (int64_t done = 0; done < rows; done += step) {
    MultiplyPanelByPanel(panel.Rows(row + done, std::min(step, rows - done)));
  }
}

// Multiplies all the rows by the panel at `column`, and prefetches the next one.
void MultiplyPanel(const GemmArgs& args, const ScaledRow* rows, const ScaledPanel& panel,
                   int64_t column) {
  const PackedB& b = args.b;
  const RowTiles tiles(args.rows, std::ssize(kKernels));
  const int64_t row_bytes = RowFloats(b.format.type) * sizeof(float);
  const float* next = column + kWidth >= b.columns && args.next_b != nullptr
                          ? args.next_b
                          : b.data + (column / kWidth + 1) * b.panel_stride;
  HWY_ALIGN float sums[kKernels.size() * kWidth];
  PairedTile tile = {.b = panel.values,
                     .k = b.k,
                     .sums = sums,
                     .fetch = reinterpret_cast<const char*>(next),
                     .fetch_step = CeilDiv(row_bytes, tiles.count),
                     .stream_bytes = b.k / 3 * row_bytes};
  TileOutput out(args);
  out.Advance(0, column);
  for (int64_t i = 0, row = 0; i < tiles.count; ++i) {
    const int64_t height = tiles.Rows(i);
    PrefetchRows(out.c, out.c_stride, height);
    if (out.epilogue.residual != nullptr && out.epilogue.residual != out.c) {
      PrefetchRows(out.epilogue.residual, out.epilogue.residual_stride, height);
    }
    tile.a = rows[row].values;
    kKernels[height - 1](tile);
    for (uint32_t left = StoreRows(sums, std::span(rows + row, height), panel, out); left != 0;) {
      const int first = std::countr_zero(left);
      const int count = std::countr_one(left >> first);
      MultiplyWithoutPairs(args, row + first, count, column);
      left &= ~0U << (first + count);
    }
    tile.fetch += b.k / 3 * tile.fetch_step;
    out.Advance(height, 0);
    row += height;
  }
}

void MultiplyInPairs(const GemmArgs& args) {
  ScaledRow rows[kMaxPairedRows];
  ScaledPanel panel;
  const PackedB& b = args.b;
  ScaleRows(args, b.sums.unit, rows);
  for (int64_t column = 0; column < b.columns; column += kWidth) {
    const int64_t columns = std::min(kWidth, b.columns - column);
    if (columns == kWidth && b.k >= 3 && ScalePanel(b, column / kWidth, panel)) {
      MultiplyPanel(args, rows, panel, column);
    } else {
      MultiplyWithoutPairs(args, 0, args.rows, column);
    }
    SweepActivation(args, 0, args.rows, column, columns);
  }
}

#else

double InnerLoopCost() { return 1; }
void SumPanelOfType(WeightType /*type*/, const float* /*from*/, int64_t /*k*/, float* /*sums*/) {}
void MultiplyInPairs(const GemmArgs& args) { MultiplyPanelByPanel(args); }

#endif

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(InnerLoopCost);
HWY_EXPORT(SumPanelOfType);
HWY_EXPORT(MultiplyInPairs);

double PairedCost(const GemmArgs& args) {
  const PackedB& b = args.b;
  const int64_t length = b.k / std::max<int64_t>(std::ssize(args.segments), 1);
  const int64_t whole = b.columns / PanelWidth() * PanelWidth();
  if (args.rows == 0 || whole == 0 || length < 32) return std::numeric_limits<double>::infinity();
  const double loop = HWY_DYNAMIC_DISPATCH(InnerLoopCost)();
  const auto k = static_cast<double>(std::min(b.k, kMaxPairedK));
  // Preparing a panel takes as long as multiplying it by this many rows.
  const double panel_rows = 2.5 + 2.5 * b.sums.copied + (b.sums.data == nullptr ? 2.5 : 0);
  const double paired = loop + panel_rows / std::min(args.rows, kMaxPairedRows) + 5 / k;
  // A last, narrow panel is not paired. The second term is for scaling A.
  return (paired * whole + (b.columns - whole) + 9 + 150 / k) / b.columns;
}

int64_t PanelSumsSize(const PackedB& b, int64_t slice_length) {
  const bool may_pair = b.format.finite && b.format.type != WeightType::kRoundedPairs &&
                        PairedCost({.rows = kMaxPairedRows, .b = b}) < 1;
  return may_pair ? CeilDiv(b.k, slice_length) * 2 * RoundUp(b.columns, PanelWidth()) : 0;
}

PanelSums SumPanels(const PackedB& b, int64_t slice_length, float* memory, Parallel& parallel) {
  const int64_t width = PanelWidth();
  const int64_t slices = CeilDiv(b.k, slice_length);
  // Item i is slice i % slices of panel i / slices.
  const int64_t items = CeilDiv(b.columns, width) * slices;
  const auto slice_of = [&](int64_t i) {
    const int64_t first = i % slices * slice_length;
    return b.Columns(i / slices * width, width).Rows(first, std::min(slice_length, b.k - first));
  };
  parallel.ForRanges(items, 4, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      const PackedB slice = slice_of(i);
      HWY_DYNAMIC_DISPATCH(SumPanelOfType)(b.format.type, slice.data, slice.k,
                                           memory + i * 2 * width);
    }
  });
  if (parallel.Interrupted()) return {};

  // The unit and the share of copies need only be typical, so a large matrix is sampled.
  const int64_t step = (items / 256) | 1;
  // The unit follows the geometric mean, which a few outliers hardly move. Its bounds keep products
  // of scales finite.
  constexpr double kMostExponent = 16;
  const auto squares_of = [&](int64_t i) { return std::span(memory + i * 2 * width, width); };
  double exponents = 0;
  double count = 0;
  for (int64_t i = 0; i < items; i += step) {
    const auto length = static_cast<float>(slice_of(i).k);
    for (const float squares : squares_of(i)) {
      if (!std::isnormal(squares / length)) continue;
      exponents += std::ilogb(squares / length) + 0.5;
      ++count;
    }
  }
  const double exponent = std::round(exponents / std::max(count, 1.0) / 2);
  PanelSums sums = {
      memory, slices * 2 * width, slice_length,
      static_cast<float>(std::exp2(std::clamp(exponent, -kMostExponent, kMostExponent)))};
  int64_t in_place = 0;
  for (int64_t i = 0; i < items && b.format.type == WeightType::kFloat32; i += step) {
    const auto length = static_cast<float>(slice_of(i).k);
    in_place += std::ranges::all_of(
        squares_of(i), [&](float squares) { return sums.IsNearUnit(squares / length); });
  }
  sums.copied = 1 - static_cast<float>(in_place) / static_cast<float>(CeilDiv(items, step));
  return sums;
}

void MultiplyPaired(const GemmArgs& args) { HWY_DYNAMIC_DISPATCH(MultiplyInPairs)(args); }

}  // namespace onnxd::simd
#endif
