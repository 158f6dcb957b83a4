// Winograd's transforms along one axis. Include it after hwy/foreach_target.h.
#include "engine/kernels/conv/winograd_transforms.h"

#if defined(ONNXD_KERNELS_CONV_WINOGRAD_LINES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_CONV_WINOGRAD_LINES_INL_H_
#undef ONNXD_KERNELS_CONV_WINOGRAD_LINES_INL_H_
#else
#define ONNXD_KERNELS_CONV_WINOGRAD_LINES_INL_H_
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::winograd_lines {
namespace hn = hwy::HWY_NAMESPACE;

using D = hn::CappedTag<float, kWinogradChannels>;
using V = hn::Vec<D>;
inline constexpr int64_t kLanes = hn::MaxLanes(D());

inline constexpr float kA = 0.625f;
inline constexpr float kB = 1.5f;
inline constexpr float kA2 = kA * kA;
inline constexpr float kB2 = kB * kB;

// factor * x + y
HWY_INLINE V Fma(float factor, V x, V y) { return hn::MulAdd(hn::Set(D(), factor), x, y); }
HWY_INLINE V Fnma(float factor, V x, V y) { return hn::NegMulAdd(hn::Set(D(), factor), x, y); }
HWY_INLINE V Times(float factor, V x) { return hn::Mul(hn::Set(D(), factor), x); }

// Each transform along one axis, in place, for each size of tile.

HWY_INLINE void InputLine(V (&x)[6]) {
  const V even_a = Fnma(kB2, x[2], x[4]), odd_a = Fnma(kB2, x[1], x[3]);
  const V even_b = Fnma(kA2, x[2], x[4]), odd_b = Fnma(kA2, x[1], x[3]);
  x[0] = Fnma(kA2, Fnma(kB2, x[0], x[2]), even_a);
  x[5] = Fnma(kA2, odd_a, Fnma(kB2, x[3], x[5]));
  x[1] = Fma(kA, odd_a, even_a);
  x[2] = Fnma(kA, odd_a, even_a);
  x[3] = Fma(kB, odd_b, even_b);
  x[4] = Fnma(kB, odd_b, even_b);
}

HWY_INLINE void InputLine(V (&x)[4]) {
  const V x1 = x[1], x2 = x[2];
  x[0] = hn::Sub(x[0], x2);
  x[1] = hn::Add(x2, x1);
  x[2] = hn::Sub(x2, x1);
  x[3] = hn::Sub(x[3], x1);
}

// With stride 2, the two windows share one pixel, which is multiplied once.
HWY_INLINE void InputLine(V (&x)[5]) {
  x[0] = hn::Sub(x[0], x[2]);
  x[4] = hn::Sub(x[4], x[2]);
}

HWY_INLINE void OutputLine(V (&x)[5]) {
  x[0] = hn::Add(hn::Add(x[0], x[1]), x[2]);
  x[1] = hn::Add(hn::Add(x[4], x[3]), x[2]);
}

HWY_INLINE void WeightLine(V (&x)[5]) {
  x[4] = x[2];
  x[3] = x[1];
  x[2] = hn::Add(x[0], x[2]);
}

HWY_INLINE void OutputLine(V (&x)[6]) {
  const V even_a = hn::Add(x[1], x[2]), odd_a = hn::Sub(x[1], x[2]);
  const V even_b = hn::Add(x[3], x[4]), odd_b = hn::Sub(x[3], x[4]);
  x[0] = hn::Add(hn::Add(x[0], even_a), even_b);
  x[1] = Fma(kA, odd_a, Times(kB, odd_b));
  x[2] = Fma(kA2, even_a, Times(kB2, even_b));
  x[3] = Fma(kA2 * kA, odd_a, Fma(kB2 * kB, odd_b, x[5]));
}

HWY_INLINE void OutputLine(V (&x)[4]) {
  x[0] = hn::Add(hn::Add(x[0], x[1]), x[2]);
  x[1] = hn::Add(hn::Sub(x[1], x[2]), x[3]);
}

HWY_INLINE void WeightLine(V (&x)[6]) {
  constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
  constexpr float kScaleB = 1 / (2 * kB2 * (kB2 - kA2));
  const V even_a = Fma(kA2, x[2], x[0]), even_b = Fma(kB2, x[2], x[0]), odd = x[1];
  x[5] = x[2];
  x[0] = Times(1 / (kA2 * kB2), x[0]);
  x[1] = Times(kScaleA, Fma(kA, odd, even_a));
  x[2] = Times(kScaleA, Fnma(kA, odd, even_a));
  x[3] = Times(kScaleB, Fma(kB, odd, even_b));
  x[4] = Times(kScaleB, Fnma(kB, odd, even_b));
}

HWY_INLINE void WeightLine(V (&x)[4]) {
  const V even = hn::Add(x[0], x[2]), odd = x[1];
  x[3] = x[2];
  x[1] = Times(0.5f, hn::Add(even, odd));
  x[2] = Times(0.5f, hn::Sub(even, odd));
}

}  // namespace onnxd::simd::HWY_NAMESPACE::winograd_lines
HWY_AFTER_NAMESPACE();

#endif
