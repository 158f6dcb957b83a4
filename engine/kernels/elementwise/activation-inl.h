// Activations and the functions that they are made of, on vectors of floats. Include it after
// hwy/foreach_target.h. All of them map NaN to NaN. The polynomials are minimax fits.
#include "engine/kernels/elementwise/activation.h"

#if defined(ONNXD_KERNELS_ACTIVATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_ACTIVATION_INL_H_
#undef ONNXD_KERNELS_ACTIVATION_INL_H_
#else
#define ONNXD_KERNELS_ACTIVATION_INL_H_
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Max and Min that keep a NaN in `x`. x86 returns its second operand when either is NaN.
template <class V>
HWY_INLINE V AtLeast(V x, V low) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  return hn::Max(low, x);
#else
  return hn::IfThenElse(hn::Lt(x, low), low, x);
#endif
}

template <class V>
HWY_INLINE V AtMost(V x, V high) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  return hn::Min(high, x);
#else
  return hn::IfThenElse(hn::Gt(x, high), high, x);
#endif
}

template <class V>
HWY_INLINE V Between(V x, V low, V high) {
  return AtMost(AtLeast(x, low), high);
}

// Horner's rule, from the coefficient of the highest power down.
template <class D, class V, typename... Floats>
HWY_INLINE V Polynomial(D d, V x, float highest, Floats... lower) {
  V sum = hn::Set(d, highest);
  ((sum = hn::MulAdd(sum, x, hn::Set(d, lower))), ...);
  return sum;
}

// Adding this rounds a float to a whole number n, and leaves n + 127 in the lowest bits.
inline constexpr float kExponentRounder = 12582912.0f + 127;

// 2^n from n + kExponentRounder. It is 0 for n = -127 and infinite for n = 128.
template <class D, class V>
HWY_INLINE V PowerOfTwo(D d, V rounded) {
  return hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded)));
}

// exp(x - n ln 2), for the whole number n nearest to x / ln 2.
template <class D, class V>
HWY_INLINE V ExpOfRemainder(D d, V x, V n) {
  V r = hn::MulAdd(n, hn::Set(d, -0.693359375f), x);
  r = hn::MulAdd(n, hn::Set(d, 2.12194440e-4f), r);
  return Polynomial(d, r, 0.00829045289f, 0.0418979629f, 0.166676348f, 0.499991493f, 0.999999707f,
                    1.0f);
}

// exp(x) with a relative error below 3e-7, but 0 below -87.7 and infinite above 88.4, which is
// enough for softmax and sigmoids.
template <class D, class V>
HWY_INLINE V FastExp(D d, V x) {
  x = Between(x, hn::Set(d, -88.0f), hn::Set(d, 89.0f));
  const V rounder = hn::Set(d, kExponentRounder);
  const V rounded = hn::MulAdd(x, hn::Set(d, 1.44269504f), rounder);
  return hn::Mul(ExpOfRemainder(d, x, hn::Sub(rounded, rounder)), PowerOfTwo(d, rounded));
}

// As accurate as FastExp, but over the whole range of float, subnormal results included.
template <class D, class V>
HWY_INLINE V FullExp(D d, V x) {
  x = Between(x, hn::Set(d, -105.0f), hn::Set(d, 89.0f));
  const V rounder = hn::Set(d, kExponentRounder);
  const V rounded = hn::MulAdd(x, hn::Set(d, 1.44269504f), rounder);
  const V n = hn::Sub(rounded, rounder);
  const V half = hn::MulAdd(n, hn::Set(d, 0.5f), rounder);
  const V rest = hn::Sub(rounded, hn::Sub(half, rounder));
  return hn::Mul(hn::Mul(ExpOfRemainder(d, x, n), PowerOfTwo(d, half)), PowerOfTwo(d, rest));
}

// Beyond this the normal distribution's tail is far below float's resolution.
inline constexpr float kNormalTailEnd = 9.0f;

// The probability that a standard normal variable exceeds t, for t in [0, kNormalTailEnd], within
// 1e-7.
template <class D, class V>
HWY_INLINE V NormalTail(D d, V t) {
  const V log2 = Polynomial(d, t, -2.33494245e-6f, 3.37377377e-5f, -1.61293483e-4f, -1.91704286e-4f,
                            0.0071268659f, -0.0525336135f, -0.459198281f, -1.15110604f, -1.0f);
  const V rounder = hn::Set(d, kExponentRounder);
  const V rounded = hn::Add(log2, rounder);
  const V fraction = hn::Sub(log2, hn::Sub(rounded, rounder));
  return hn::Mul(PowerOfTwo(d, rounded),
                 Polynomial(d, fraction, 0.00132647706f, 0.00967151497f, 0.0555073366f, 0.24022242f,
                            0.693146978f, 1.0f));
}

template <class D, class V>
HWY_INLINE V Erf(D d, V x) {
  const V one = hn::Set(d, 1.0f);
  const V size = hn::Abs(x);
  const V near_zero =
      hn::Mul(x, Polynomial(d, hn::Mul(x, x), 7.88912172e-5f, -8.02084247e-4f, 0.00518953555f,
                            -0.0268544448f, 0.112836002f, -0.376126271f, 1.12837917f));
  const V t = AtMost(hn::Mul(size, hn::Set(d, 1.41421356f)), hn::Set(d, kNormalTailEnd));
  const V far = hn::NegMulAdd(hn::Set(d, 2.0f), NormalTail(d, t), one);
  return hn::IfThenElse(hn::Ge(size, one), hn::CopySignToAbs(far, x), near_zero);
}

// numerator / (1 + exp(-x))
template <class D, class V>
HWY_INLINE V TimesSigmoid(D d, V numerator, V x) {
  return hn::Div(numerator, hn::Add(hn::Set(d, 1.0f), FastExp(d, hn::Neg(x))));
}

template <class D, class V>
HWY_INLINE V Sigmoid(D d, V x) {
  return TimesSigmoid(d, hn::Set(d, 1.0f), x);
}

template <class D, class V>
HWY_INLINE V Tanh(D d, V x) {
  const V size = hn::Abs(x);
  const V near_zero = hn::Mul(x, Polynomial(d, hn::Mul(x, x), -0.00571703133f, 0.020650575f,
                                            -0.0537434943f, 0.133314912f, -0.333332839f, 1.0f));
  const V far =
      hn::Sub(hn::Set(d, 1.0f), TimesSigmoid(d, hn::Set(d, 2.0f), hn::Neg(hn::Add(size, size))));
  return hn::IfThenElse(hn::Ge(size, hn::Set(d, 0.625f)), hn::CopySignToAbs(far, x), near_zero);
}

template <class D, class V>
HWY_INLINE V Gelu(D d, V x) {
  const V half = hn::Set(d, 0.5f);
  const V t = AtMost(hn::Abs(x), hn::Set(d, kNormalTailEnd));
  // max(x, 0), but NaN for minus infinity, as GELU's formula gives.
  const V positive = hn::MulAdd(half, x, hn::Mul(half, hn::Abs(x)));
  return hn::NegMulAdd(t, NormalTail(d, t), positive);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class D, class V>
HWY_INLINE V GeluTanh(D d, V x) {
  constexpr float kSlope = 2 * 0.7978845608f;
  return TimesSigmoid(d, x, hn::Mul(x, Polynomial(d, hn::Mul(x, x), kSlope * 0.044715f, kSlope)));
}

// One activation, with its parameters in every lane of `alpha` and `beta`.
template <ActivationKind kKind, class D, class V>
HWY_INLINE V Activated(D d, V x, V alpha, V beta) {
  using enum ActivationKind;
  if constexpr (kKind == kRelu) return AtLeast(x, hn::Zero(d));
  if constexpr (kKind == kClip) return Between(x, alpha, beta);
  if constexpr (kKind == kLeakyRelu) return hn::IfNegativeThenElse(x, hn::Mul(alpha, x), x);
  if constexpr (kKind == kSigmoid) return Sigmoid(d, x);
  if constexpr (kKind == kTanh) return Tanh(d, x);
  if constexpr (kKind == kSilu) return TimesSigmoid(d, x, hn::Mul(alpha, x));
  if constexpr (kKind == kHardSigmoid || kKind == kHardSwish) {
    const V gate = Between(hn::MulAdd(alpha, x, beta), hn::Zero(d), hn::Set(d, 1.0f));
    return kKind == kHardSwish ? hn::Mul(x, gate) : gate;
  }
  if constexpr (kKind == kGelu) return Gelu(d, x);
  if constexpr (kKind == kGeluTanh) return GeluTanh(d, x);
  return x;
}

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
