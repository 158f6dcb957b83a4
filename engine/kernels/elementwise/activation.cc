#include "engine/kernels/elementwise/activation.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/elementwise/activation.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// Like Activated. SiLU follows nearly every layer of some networks, and AVX-512 can split off and
// apply a power of two in one instruction each. Rounding the exponent adds a relative error of 1e-7
// times the input, but only where the result is far smaller than the input.
template <ActivationKind kKind, class D, class V>
HWY_INLINE V Swept(D d, V x, V alpha, V beta) {
#if HWY_TARGET <= HWY_AVX3
  if constexpr (kKind == ActivationKind::kSilu) {
    const V exponent = hn::Mul(x, hn::Mul(alpha, hn::Set(d, -1.44269504f)));
    const V fraction{_mm512_reduce_ps(exponent.raw, _MM_FROUND_TO_NEAREST_INT)};
    const V power = Polynomial(d, fraction, 0.00132647706f, 0.00967151497f, 0.0555073366f,
                               0.24022242f, 0.693146978f, 1.0f);
    const V whole = hn::Sub(exponent, fraction);
    return hn::Div(x, hn::Add(V{_mm512_scalef_ps(power.raw, whole.raw)}, hn::Set(d, 1.0f)));
  }
#endif
  return Activated<kKind>(d, x, alpha, beta);
}

template <ActivationKind kKind>
void Sweep(const Activation& activation, const float* in, float* out, int64_t rows, int64_t columns,
           int64_t stride) {
  const hn::ScalableTag<float> d;
  const int64_t lanes = hn::Lanes(d);
  const auto alpha = hn::Set(d, activation.alpha);
  const auto beta = hn::Set(d, activation.beta);
  for (int64_t row = 0; row < rows; ++row, in += stride, out += stride) {
    int64_t i = 0;
    for (; i + lanes <= columns; i += lanes) {
      hn::StoreU(Swept<kKind>(d, hn::LoadU(d, in + i), alpha, beta), d, out + i);
    }
    if (const size_t rest = columns - i; rest > 0) {
      hn::StoreN(Swept<kKind>(d, hn::LoadN(d, in + i, rest), alpha, beta), d, out + i, rest);
    }
  }
}

void SweepAny(const Activation& activation, const float* in, float* out, int64_t rows,
              int64_t columns, int64_t stride) {
  using enum ActivationKind;
  // In the order of ActivationKind.
  static constexpr decltype(&Sweep<kNone>) kSweeps[] = {
      Sweep<kNone>,      Sweep<kRelu>, Sweep<kClip>,    Sweep<kLeakyRelu>,
      Sweep<kSigmoid>,   Sweep<kTanh>, Sweep<kSilu>,    Sweep<kHardSigmoid>,
      Sweep<kHardSwish>, Sweep<kGelu>, Sweep<kGeluTanh>};
  kSweeps[static_cast<int>(activation.kind)](activation, in, out, rows, columns, stride);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(SweepAny);

void Activate(const Activation& activation, const float* in, int64_t count, float* out) {
  if (activation.is_none() && in == out) return;
  HWY_DYNAMIC_DISPATCH(SweepAny)(activation, in, out, 1, count, 0);
}

void ActivateRows(const Activation& activation, float* data, int64_t rows, int64_t columns,
                  int64_t stride) {
  if (activation.is_none()) return;
  if (stride == columns) return Activate(activation, data, rows * columns, data);
  HWY_DYNAMIC_DISPATCH(SweepAny)(activation, data, data, rows, columns, stride);
}

}  // namespace onnxd::simd
#endif
