#include "engine/kernels/ml/matrix_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/ml/matrix_vector.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <bool kDistance, typename V>
HWY_INLINE V AddTerm(V a, V b, V sum) {
  if constexpr (kDistance) a = b = hn::Sub(a, b);
  return hn::MulAdd(a, b, sum);
}

template <bool kDistance, int kRows>
HWY_INLINE void SumRows(const float* vector, const float* matrix, int64_t width, float* results) {
  const hn::ScalableTag<float> d;
  const int64_t lanes = hn::Lanes(d);
  hn::Vec<decltype(d)> sums[kRows];
  for (auto& sum : sums) sum = hn::Zero(d);
  int64_t i = 0;
  for (; i + lanes <= width; i += lanes) {
    const auto x = hn::LoadU(d, vector + i);
    for (int r = 0; r < kRows; ++r) {
      sums[r] = AddTerm<kDistance>(x, hn::LoadU(d, matrix + r * width + i), sums[r]);
    }
  }
  const auto x = hn::LoadN(d, vector + i, width - i);
  for (int r = 0; r < kRows; ++r) {
    const auto rest = hn::LoadN(d, matrix + r * width + i, width - i);
    results[r] = hn::ReduceSum(d, AddTerm<kDistance>(x, rest, sums[r]));
  }
}

template <bool kDistance>
void SumAllRows(const float* vector, const float* matrix, int64_t rows, int64_t width,
                float* results) {
  int64_t r = 0;
  for (; r + 4 <= rows; r += 4)
    SumRows<kDistance, 4>(vector, matrix + r * width, width, results + r);
  for (; r < rows; ++r) SumRows<kDistance, 1>(vector, matrix + r * width, width, results + r);
}

void RowSums(bool distance, const float* vector, const float* matrix, int64_t rows, int64_t width,
             float* results) {
  (distance ? SumAllRows<true> : SumAllRows<false>)(vector, matrix, rows, width, results);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(RowSums);

void DotWithRows(const float* vector, const float* matrix, int64_t rows, int64_t width,
                 float* results) {
  HWY_DYNAMIC_DISPATCH(RowSums)(false, vector, matrix, rows, width, results);
}

void SquaredDistanceToRows(const float* vector, const float* matrix, int64_t rows, int64_t width,
                           float* results) {
  HWY_DYNAMIC_DISPATCH(RowSums)(true, vector, matrix, rows, width, results);
}

}  // namespace onnxd::simd
#endif
