// Clamps and rounds scaled sums to 8 bits. Include it after hwy/foreach_target.h.
#include "engine/kernels/elementwise/activation.h"
#include "engine/kernels/int8/quantize.h"

#if defined(ONNXD_KERNELS_INT8_REQUANTIZE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_INT8_REQUANTIZE_INL_H_
#undef ONNXD_KERNELS_INT8_REQUANTIZE_INL_H_
#else
#define ONNXD_KERNELS_INT8_REQUANTIZE_INL_H_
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

// Gives what Bounds::Clamp and RoundToBytes give, for values that round into int32. It clamps after
// rounding, when four times as many values fit in a vector.
struct ByteRounder {
  explicit ByteRounder(const Int8Epilogue& epilogue)
      : zero(hn::Set(kShorts, static_cast<int16_t>(epilogue.output.unsigned_zero()))),
        flip(hn::Set(kBytes, epilogue.output.flip())) {
    const Bounds bounds(epilogue.output, epilogue.activation);
    low = PackRounded(bounds.low, bounds.low, bounds.low, bounds.low, zero);
    high = PackRounded(bounds.high, bounds.high, bounds.high, bounds.high, zero);
  }

  // See OrderPackedBytes.
  HWY_INLINE Bytes ByBlock(Floats a, Floats b, Floats c, Floats d) const {
    return hn::Xor(hn::Min(hn::Max(PackRounded(a, b, c, d, zero), low), high), flip);
  }
  HWY_INLINE Bytes InOrder(Floats a, Floats b, Floats c, Floats d) const {
    return OrderPackedBytes(ByBlock(a, b, c, d));
  }

  Shorts zero;
  Bytes flip;
  Bytes low;
  Bytes high;
};

HWY_INLINE Floats Scale(Ints sums, const float* scales, const float* biases) {
  return hn::MulAdd(hn::ConvertTo(kFloats, sums), hn::Load(kFloats, scales),
                    hn::Load(kFloats, biases));
}

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
