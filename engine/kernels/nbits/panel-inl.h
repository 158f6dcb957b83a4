// What the tiles of the block-quantized matmul share. Include it after hwy/foreach_target.h.
#include <algorithm>

#include "engine/kernels/nbits/tiles.h"

#if defined(ONNXD_KERNELS_NBITS_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_NBITS_PANEL_INL_H_
#undef ONNXD_KERNELS_NBITS_PANEL_INL_H_
#else
#define ONNXD_KERNELS_NBITS_PANEL_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::nbits {

using gemm::D;
using gemm::kLanes;
using gemm::kWidth;
using gemm::V;

inline constexpr int64_t kVectorBytes = 4 * kLanes;
// A row of words: one for each column of a panel.
inline constexpr int64_t kWordRowBytes = 4 * kWidth;
// A tile's sums take half of the registers.
inline constexpr int kTileRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 4;

// Reads a block's row of scales or of zero points.
HWY_INLINE void LoadParameters(WeightType type, const std::byte* row, V& left, V& right) {
  const auto* from = reinterpret_cast<const float*>(row);
  if (type == WeightType::kBFloat16) {
    gemm::LoadPanelRow<WeightType::kBFloat16>(from, left, right);
  } else if (gemm::kHasFloat16 && type == WeightType::kFloat16) {
    gemm::LoadPanelRow<WeightType::kFloat16>(from, left, right);
  } else {
    gemm::LoadPanelRow<WeightType::kFloat32>(from, left, right);
  }
}

// Prefetches the weights that lie some blocks past these. Panels follow one another, so the last
// blocks of one fetch the first of the next.
inline constexpr int64_t kPrefetchDistance = 4 << 10;
template <int64_t kBytes>
HWY_INLINE void PrefetchAhead(const std::byte* weights, int64_t distance = kPrefetchDistance) {
  ONNXD_UNROLLED for (int64_t at = 0; at < kBytes; at += kAlignment) {
    __builtin_prefetch(weights + distance + at);
  }
}

// Loads the vector at `column` of a row of `columns` floats. A null row, and the lanes past its
// end, give zeros.
HWY_INLINE V LoadColumns(const float* row, int64_t column, int64_t columns) {
  if (row == nullptr || column >= columns) return hn::Zero(D());
  return column + kLanes <= columns ? hn::LoadU(D(), row + column)
                                    : hn::LoadN(D(), row + column, columns - column);
}

// Writes `sums`, which is [rows, width], to C at `row` and `column`, plus the same part of `addend`
// unless that is null.
inline HWY_NOINLINE void StoreTile(const NBitsArgs& args, const float* addend, const float* sums,
                                   int64_t row, int64_t rows, int64_t column, int64_t width) {
  const int64_t columns = args.b->columns;
  const int64_t end = std::min(columns, column + width);
  for (int64_t start = row * columns; rows > 0; --rows, start += columns, sums += width) {
    float* c = args.c + start;
    for (int64_t n = column; n < end; n += kLanes) {
      V sum = hn::Load(D(), sums + n - column);
      if (addend != nullptr) sum = hn::Add(sum, LoadColumns(addend + start, n, columns));
      if (n + kLanes <= end) {
        hn::StoreU(sum, D(), c + n);
      } else {
        hn::StoreN(sum, D(), c + n, end - n);
      }
    }
  }
}

}  // namespace onnxd::simd::HWY_NAMESPACE::nbits
HWY_AFTER_NAMESPACE();

#endif
