#include "engine/kernels/gemm/float64.h"

#include <algorithm>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/common/row_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/float64.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::ScalableTag<double>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = hn::MaxLanes(D());
constexpr int64_t kWidth = 2 * kLanes;
constexpr int kMaxRows = 6;

// Multiplies kRows rows by a panel: `args.columns` is at most kWidth, but each row of B can be read
// as kWidth consecutive values. If `accumulates`, the sums start from C.
template <int kRows>
void MultiplyTile(const Float64GemmArgs& args, bool accumulates) {
  const D d;
  const size_t left_count = std::min(args.columns, kLanes);
  const size_t right_count = args.columns - left_count;
  V left[kRows];
  V right[kRows];
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const double* c = args.c + r * args.c_stride;
    left[r] = accumulates ? hn::LoadN(d, c, left_count) : hn::Zero(d);
    right[r] = accumulates ? hn::LoadN(d, c + left_count, right_count) : hn::Zero(d);
  }
  for (int64_t k = 0; k < args.k; ++k) {
    const double* a = args.a.data + k * args.a.column_stride;
    const V b_left = hn::LoadU(d, args.b.data + k * args.b.row_stride);
    const V b_right = hn::LoadU(d, args.b.data + k * args.b.row_stride + kLanes);
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      const V factor = hn::Set(d, a[r * args.a.row_stride]);
      left[r] = hn::MulAdd(factor, b_left, left[r]);
      right[r] = hn::MulAdd(factor, b_right, right[r]);
    }
  }
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    double* c = args.c + r * args.c_stride;
    if (args.columns == kWidth) {
      hn::StoreU(left[r], d, c);
      hn::StoreU(right[r], d, c + kLanes);
    } else {
      hn::StoreN(left[r], d, c, left_count);
      hn::StoreN(right[r], d, c + left_count, right_count);
    }
  }
}

// Copies B, which has at most kWidth columns, into rows of kWidth that are padded with zeros.
void PackPanel(const Float64GemmArgs& args, double* panel) {
  const D d;
  for (int64_t k = 0; k < args.k; ++k, panel += kWidth) {
    const double* from = args.b.data + k * args.b.row_stride;
    if (args.b.column_stride == 1) {
      const size_t left_count = std::min(args.columns, kLanes);
      hn::Store(hn::LoadN(d, from, left_count), d, panel);
      hn::Store(hn::LoadN(d, from + left_count, args.columns - left_count), d, panel + kLanes);
    } else {
      std::fill_n(panel, kWidth, 0.0);
      for (int64_t n = 0; n < args.columns; ++n) panel[n] = from[n * args.b.column_stride];
    }
  }
}

void MultiplyByTiles(const Float64GemmArgs& args) {
  static constexpr decltype(&MultiplyTile<1>) kTiles[kMaxRows] = {MultiplyTile<1>, MultiplyTile<2>,
                                                                  MultiplyTile<3>, MultiplyTile<4>,
                                                                  MultiplyTile<5>, MultiplyTile<6>};
  // A panel of this many steps along K stays in L1.
  constexpr int64_t kMaxSlice = 128;
  HWY_ALIGN double panel[kMaxSlice * kWidth];
  const RowTiles tiles(args.rows, kMaxRows);
  // One tile reads each value of B once, so it reads B in place, a few rows at a time.
  const bool in_place = tiles.count == 1 && args.b.column_stride == 1;
  const int64_t slice = in_place && args.columns > kWidth ? 16 : kMaxSlice;
  for (int64_t first = 0; first < args.k; first += slice) {
    for (int64_t column = 0; column < args.columns; column += kWidth) {
      Float64GemmArgs part = args;
      part.k = std::min(slice, args.k - first);
      part.columns = std::min(kWidth, args.columns - column);
      part.b.data += first * args.b.row_stride + column * args.b.column_stride;
      if (!in_place || part.columns < kWidth) {
        PackPanel(part, panel);
        part.b = {panel, kWidth, 1};
      }
      for (int64_t tile = 0, row = 0; tile < tiles.count; row += tiles.Rows(tile++)) {
        part.a.data = args.a.data + row * args.a.row_stride + first * args.a.column_stride;
        part.c = args.c + row * args.c_stride + column;
        kTiles[tiles.Rows(tile) - 1](part, first > 0);
      }
    }
  }
}

double Dot(const double* a, const double* b, int64_t count) {
  const D d;
  V sums[4] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  int64_t k = 0;
  for (; k + 4 * kLanes <= count; k += 4 * kLanes) {
    ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
      const int64_t at = k + i * kLanes;
      sums[i] = hn::MulAdd(hn::LoadU(d, a + at), hn::LoadU(d, b + at), sums[i]);
    }
  }
  V sum = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
  for (; k < count; k += kLanes) {
    sum = hn::MulAdd(hn::LoadN(d, a + k, count - k), hn::LoadN(d, b + k, count - k), sum);
  }
  return hn::ReduceSum(d, sum);
}

void MultiplyOnTarget(const Float64GemmArgs& args) {
  if (args.rows == 0 || args.columns == 0) return;
  for (int64_t row = 0; args.k == 0 && row < args.rows; ++row) {
    std::fill_n(args.c + row * args.c_stride, args.columns, 0.0);
  }
  // Few columns would leave a panel mostly empty, and few rows would not repay transposing B.
  const bool by_dots = args.a.column_stride == 1 && args.b.row_stride == 1 && args.k >= kLanes &&
                       (args.columns <= 2 || args.rows <= 4);
  if (!by_dots) return MultiplyByTiles(args);
  for (int64_t column = 0; column < args.columns; ++column) {
    for (int64_t row = 0; row < args.rows; ++row) {
      args.c[row * args.c_stride + column] =
          Dot(args.a.data + row * args.a.row_stride, args.b.data + column * args.b.column_stride,
              args.k);
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(MultiplyOnTarget);

void Float64Gemm(const Float64GemmArgs& args) { HWY_DYNAMIC_DISPATCH(MultiplyOnTarget)(args); }

}  // namespace onnxd::simd
#endif
