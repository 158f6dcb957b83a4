// Conversions between vectors of float32 and of int8 or uint8. Include it after
// hwy/foreach_target.h.
#include <cstdint>

#if defined(ONNXD_KERNELS_QUANTIZE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_QUANTIZE_INL_H_
#undef ONNXD_KERNELS_QUANTIZE_INL_H_
#else
#define ONNXD_KERNELS_QUANTIZE_INL_H_
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Clamps to [low, high]; NaN becomes `low`. x86's Max already returns its second operand for NaN,
// and other targets need a select.
template <class V>
HWY_INLINE V ClampNumber(V x, V low, V high) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  return hn::Min(hn::Max(x, low), high);
#else
  return hn::Min(hn::IfThenElse(hn::Gt(x, low), x, low), high);
#endif
}

// Adding this to a float below 2^22 in magnitude rounds it, ties to even, and leaves the result in
// the lowest bits.
inline constexpr float kRounder = 0x1.8p23f;

// One vector of 8-bit values from the four vectors of floats `part(0)` to `part(3)`, which are
// within [-zero_point, 255 - zero_point]. Each is rounded, added to `zero_point`, and XORed with
// `sign_flip`, which is 0x80 for int8 and 0 for uint8.
template <class Part>
HWY_INLINE auto RoundToBytes(const Part& part, int32_t zero_point, uint8_t sign_flip) {
  const hn::ScalableTag<int16_t> shorts;
  const hn::ScalableTag<uint8_t> bytes;
  const hn::ScalableTag<int32_t> ints;
  const auto rounded = [&](int i) HWY_ATTR {
    return hn::Sub(hn::BitCast(ints, hn::Add(part(i), hn::Set(hn::ScalableTag<float>(), kRounder))),
                   hn::Set(ints, hwy::BitCastScalar<int32_t>(kRounder) - zero_point));
  };
  const auto half = [&](int first) HWY_ATTR {
    return hn::OrderedDemote2To(shorts, rounded(first), rounded(first + 1));
  };
  return hn::Xor(hn::OrderedDemote2To(bytes, half(0), half(2)), hn::Set(bytes, sign_flip));
}

// Returns one vector of float((byte ^ sign_flip) - zero_point).
template <class D>
HWY_INLINE hn::Vec<D> BytesToFloats(D d, const uint8_t* from, int32_t zero_point,
                                    uint8_t sign_flip) {
  const hn::RebindToSigned<D> ints;
  const auto wide = hn::PromoteTo(ints, hn::LoadU(hn::Rebind<uint8_t, D>(), from));
  return hn::ConvertTo(d,
                       hn::Sub(hn::Xor(wide, hn::Set(ints, sign_flip)), hn::Set(ints, zero_point)));
}

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
