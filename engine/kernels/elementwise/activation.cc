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
      hn::StoreU(Activated<kKind>(d, hn::LoadU(d, in + i), alpha, beta), d, out + i);
    }
    if (const size_t rest = columns - i; rest > 0) {
      hn::StoreN(Activated<kKind>(d, hn::LoadN(d, in + i, rest), alpha, beta), d, out + i, rest);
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
