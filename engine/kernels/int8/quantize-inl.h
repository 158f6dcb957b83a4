// Conversions between vectors of float32 and of int8 or uint8. Include it after
// hwy/foreach_target.h.
#include <array>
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

// Rounds ties to even. The result must fit in int32.
HWY_INLINE auto RoundInRange(hn::Vec<hn::ScalableTag<float>> x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // Highway's NearestInt spends more instructions on numbers that are out of range.
  const hn::ScalableTag<int32_t> ints;
  auto rounded = hn::Zero(ints).raw;
  asm("vcvtps2dq %1, %0" : "=v"(rounded) : "v"(x.raw));
  return hn::Vec<decltype(ints)>{rounded};
#else
  return hn::NearestInt(x);
#endif
}

// Packing four vectors into one works within 16-byte blocks: each block of the result comes from
// that block of the four. This puts the bytes in the order of the four vectors.
HWY_INLINE auto OrderPackedBytes(hn::Vec<hn::ScalableTag<uint8_t>> by_block) {
  const hn::ScalableTag<int32_t> ints;
  constexpr int kBlocks = hn::MaxLanes(ints) / 4;
  if constexpr (kBlocks == 1) return by_block;
  static constexpr auto kOrder = [] {
    std::array<int32_t, size_t{4} * kBlocks> order = {};
    for (int i = 0; i < 4 * kBlocks; ++i) order[i] = i % kBlocks * 4 + i / kBlocks;
    return order;
  }();
  return hn::BitCast(
      hn::ScalableTag<uint8_t>(),
      hn::TableLookupLanes(hn::BitCast(ints, by_block), hn::SetTableIndices(ints, kOrder.data())));
}

// Rounds four vectors, adds `zero_point` and saturates to uint8. See OrderPackedBytes for the
// order.
template <class V>
HWY_INLINE auto PackRounded(V a, V b, V c, V d, hn::Vec<hn::ScalableTag<int16_t>> zero_point) {
  const hn::ScalableTag<int16_t> shorts;
  const auto half = [&](V x, V y) HWY_ATTR {
    return hn::SaturatedAdd(hn::ReorderDemote2To(shorts, RoundInRange(x), RoundInRange(y)),
                            zero_point);
  };
  return hn::ReorderDemote2To(hn::ScalableTag<uint8_t>(), half(a, b), half(c, d));
}

// One vector of 8-bit values from the four vectors of floats `part(0)` to `part(3)`, which are
// within [-zero_point, 255 - zero_point]. Each is rounded, added to `zero_point`, and XORed with
// `sign_flip`, which is 0x80 for int8 and 0 for uint8.
template <class Part>
HWY_INLINE auto RoundToBytes(const Part& part, int32_t zero_point, uint8_t sign_flip) {
  const auto zero = hn::Set(hn::ScalableTag<int16_t>(), static_cast<int16_t>(zero_point));
  return OrderPackedBytes(hn::Xor(PackRounded(part(0), part(1), part(2), part(3), zero),
                                  hn::Set(hn::ScalableTag<uint8_t>(), sign_flip)));
}

// Returns one vector of float((byte ^ sign_flip) - zero_point).
template <class D>
HWY_INLINE hn::Vec<D> BytesToFloats(D d, const uint8_t* from, int32_t zero_point,
                                    uint8_t sign_flip) {
  const hn::RebindToSigned<D> ints;
  const auto wide = hn::PromoteTo(ints, hn::LoadU(hn::Rebind<uint8_t, D>(), from));
  // The lowest bits of kRounder count in ones.
  const auto shifted =
      hn::Xor(wide, hn::Set(ints, hwy::BitCastScalar<int32_t>(kRounder) | sign_flip));
  return hn::Sub(hn::BitCast(d, shifted), hn::Set(d, kRounder + static_cast<float>(zero_point)));
}

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
