// The instruction of Int8Method::kDots, which adds four products of bytes straight into 32 bits. It
// is inline assembly because it is independent of the Highway target: an AVX2 or AVX-512 CPU may or
// may not have it. Include this after hwy/foreach_target.h.
#if defined(ONNXD_KERNELS_INT8_DOT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_INT8_DOT_INL_H_
#undef ONNXD_KERNELS_INT8_DOT_INL_H_
#else
#define ONNXD_KERNELS_INT8_DOT_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/int8/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::int8 {

inline constexpr bool kMayHaveDots = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
// Whether DotAccumulate reads its first operand as unsigned. The second is always signed.
inline constexpr bool kDotsTakeUnsigned = true;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
inline bool CpuHasDots() { return __builtin_cpu_supports("avx512vnni") != 0; }
HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(x.raw), "v"(y.raw));
}
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
inline bool CpuHasDots() { return __builtin_cpu_supports("avxvnni") != 0; }
HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(x.raw), "x"(y.raw));
}
#else
inline bool CpuHasDots() { return false; }
HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  sums = hn::SumOfMulQuadAccumulate(kInts, x, y, sums);
}
#endif

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
