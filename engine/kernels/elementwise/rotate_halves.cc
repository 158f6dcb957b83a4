#include "engine/kernels/elementwise/rotate_halves.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/elementwise/rotate_halves.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

void RotateOnTarget(const float* in, int64_t half, Angles first, Angles second, float* out) {
  const hn::ScalableTag<float> d;
  ForVectors(half, [&](int64_t i, auto count) HWY_ATTR {
    const auto load = [&](const float* row) HWY_ATTR { return LoadSome(d, row + i, count); };
    const auto x = load(in);
    const auto y = load(in + half);
    StoreSome(hn::NegMulAdd(y, load(first.sines), hn::Mul(x, load(first.cosines))), d, out + i,
              count);
    StoreSome(hn::MulAdd(x, load(second.sines), hn::Mul(y, load(second.cosines))), d,
              out + half + i, count);
  });
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(RotateOnTarget);

void RotateHalves(const float* in, int64_t half, Angles first, Angles second, float* out) {
  HWY_DYNAMIC_DISPATCH(RotateOnTarget)(in, half, first, second, out);
}

}  // namespace onnxd::simd
#endif
