// The clamp that precedes requantization. Include it after hwy/foreach_target.h.
#include "engine/kernels/elementwise/activation.h"
#include "engine/kernels/int8/quantize.h"

#if defined(ONNXD_KERNELS_INT8_BOUNDS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_INT8_BOUNDS_INL_H_
#undef ONNXD_KERNELS_INT8_BOUNDS_INL_H_
#else
#define ONNXD_KERNELS_INT8_BOUNDS_INL_H_
#endif

#include "engine/kernels/int8/panel-inl.h"
#include "engine/kernels/int8/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::int8 {

// The clamp bounds, in quantization steps from the zero point.
struct Bounds {
  Bounds(Int8Quantization quantization, const Activation& clamp) {
    const Floats least = hn::Set(kFloats, -quantization.unsigned_zero());
    const Floats most = hn::Set(kFloats, 255 - quantization.unsigned_zero());
    const auto bound = [&](float value, Floats otherwise) HWY_ATTR {
      if (clamp.is_none()) return otherwise;
      return ClampNumber(hn::Set(kFloats, value / quantization.scale), least, most);
    };
    low = bound(clamp.low(), least);
    high = bound(clamp.high(), most);
  }

  HWY_INLINE Floats Clamp(Floats x) const { return ClampNumber(x, low, high); }

  Floats low;
  Floats high;
};

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
