// The steps of a softmax over one row, which attention shares. Include it after
// hwy/foreach_target.h.
#include <cstdint>
#include <limits>

#if defined(ONNXD_KERNELS_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_SOFTMAX_INL_H_
#undef ONNXD_KERNELS_SOFTMAX_INL_H_
#else
#define ONNXD_KERNELS_SOFTMAX_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/common/loops-inl.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// The row's maximum. It may miss a NaN, which reaches the sum of the exponentials anyway.
HWY_INLINE float RowPeak(const float* in, int64_t size) {
  const hn::ScalableTag<float> d;
  const auto lowest = hn::Set(d, kMinusInfinity);
  auto peak = lowest;
  ForVectors(size, [&](int64_t i, auto count) HWY_ATTR {
    peak = hn::Max(peak, Padded(LoadSome(d, in + i, count), count, lowest));
  });
  return hn::ReduceMax(d, peak);
}

// The sum of exp(in[i] - peak). Those terms go to `out`, unless it is null.
HWY_INLINE float SumOfExponentials(const float* in, int64_t size, float peak, float* out) {
  const hn::ScalableTag<float> d;
  const auto peaks = hn::Set(d, peak);
  auto sum = hn::Zero(d);
  ForVectors(size, [&](int64_t i, auto count) HWY_ATTR {
    const auto term = FastExp(d, hn::Sub(LoadSome(d, in + i, count), peaks));
    if (out != nullptr) StoreSome(term, d, out + i, count);
    sum = hn::Add(sum, Padded(term, count, hn::Zero(d)));
  });
  return hn::ReduceSum(d, sum);
}

HWY_INLINE void ScaleRow(float* row, int64_t size, float factor) {
  const hn::ScalableTag<float> d;
  const auto factors = hn::Set(d, factor);
  ForVectors(size, [&](int64_t i, auto count) HWY_ATTR {
    StoreSome(hn::Mul(LoadSome(d, row + i, count), factors), d, row + i, count);
  });
}

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
