// The instructions of Int8Method::kDots and kMatrices, which add products of bytes straight into 32
// bits. They are inline assembly because they are independent of the Highway target: an AVX2,
// AVX-512 or NEON CPU may or may not have them. Include this after hwy/foreach_target.h.
#include <sys/auxv.h>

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

inline constexpr bool kMayHaveDots = (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_TARGET_IS_NEON;
inline constexpr bool kMayHaveMatrices = HWY_TARGET_IS_NEON;
// Whether DotAccumulate reads its first operand as unsigned. The second is always signed.
inline constexpr bool kDotsTakeUnsigned = !HWY_TARGET_IS_NEON;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
inline bool CpuHasDots() { return __builtin_cpu_supports("avx512vnni") != 0; }
HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(x.raw), "v"(y.raw));
}
HWY_INLINE void DotAccumulate(Shorts x, Shorts y, Ints& sums) {
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(x.raw), "v"(y.raw));
}
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
inline bool CpuHasDots() { return __builtin_cpu_supports("avxvnni") != 0; }
HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(x.raw), "x"(y.raw));
}
HWY_INLINE void DotAccumulate(Shorts x, Shorts y, Ints& sums) {
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums.raw) : "x"(x.raw), "x"(y.raw));
}
#elif HWY_TARGET_IS_NEON
inline bool CpuHasDots() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
inline bool CpuHasMatrices() { return CpuHasDots() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }

// The directive lets the assembler take an instruction that the compiler itself may not use.
#define ONNXD_ARM_PRODUCT(extension, instruction)            \
  asm volatile(".arch_extension " extension "\n" instruction \
               : "+w"(sums.raw)                              \
               : "w"(x.raw), "w"(y.raw))

HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  ONNXD_ARM_PRODUCT("dotprod", "sdot %0.4s, %1.16b, %2.16b");
}

// Multiplies every quad of `x` by one quad of `y`, which spares a broadcast. `quad` must be known
// once the call is inlined.
HWY_INLINE void DotAccumulateQuad(Weights x, Weights y, int quad, Ints& sums) {
  if (quad == 0) ONNXD_ARM_PRODUCT("dotprod", "sdot %0.4s, %1.16b, %2.4b[0]");
  if (quad == 1) ONNXD_ARM_PRODUCT("dotprod", "sdot %0.4s, %1.16b, %2.4b[1]");
  if (quad == 2) ONNXD_ARM_PRODUCT("dotprod", "sdot %0.4s, %1.16b, %2.4b[2]");
  if (quad == 3) ONNXD_ARM_PRODUCT("dotprod", "sdot %0.4s, %1.16b, %2.4b[3]");
}

// `x` is two rows of eight values, `y` is two columns of eight, and `sums` is 2x2, row by row.
HWY_INLINE void MatrixAccumulate(Bytes x, Weights y, Ints& sums) {
  ONNXD_ARM_PRODUCT("i8mm", "usmmla %0.4s, %1.16b, %2.16b");
}
HWY_INLINE void MatrixAccumulate(Weights x, Weights y, Ints& sums) {
  ONNXD_ARM_PRODUCT("i8mm", "smmla %0.4s, %1.16b, %2.16b");
}
#undef ONNXD_ARM_PRODUCT

// Of two vectors with a quad for each of four columns, the first (0) or last (1) two columns, each
// with both its quads.
HWY_INLINE Weights TwoColumns(Weights first, Weights second, int which) {
  const Ints a = hn::BitCast(kInts, first);
  const Ints b = hn::BitCast(kInts, second);
  return hn::BitCast(
      kWeights, which == 0 ? hn::InterleaveLower(kInts, a, b) : hn::InterleaveUpper(kInts, a, b));
}

// The first (0) or second (1) row of two 2x2 matrices that lie side by side.
HWY_INLINE Ints RowOfMatrices(Ints left, Ints right, int row) {
  return row == 0 ? hn::ConcatLowerLower(kInts, right, left)
                  : hn::ConcatUpperUpper(kInts, right, left);
}
#else
inline bool CpuHasDots() { return false; }
HWY_INLINE void DotAccumulate(Bytes x, Weights y, Ints& sums) {
  sums = hn::SumOfMulQuadAccumulate(kInts, x, y, sums);
}
#endif

// Adds two products of int16 values to each lane, on any CPU.
HWY_INLINE void WideAccumulate(Shorts x, Shorts y, Ints& sums) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // Left to itself, GCC computes all of a tile's products first and runs out of registers.
  decltype(sums.raw) products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sums.raw), "=&v"(products)
               : "v"(x.raw), "vm"(y.raw));
#else
  sums = hn::Add(sums, hn::WidenMulPairwiseAdd(kInts, x, y));
#endif
}

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
