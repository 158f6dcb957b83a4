#include "engine/kernels/elementwise/scale_shift.h"

#include "engine/kernels/common/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/elementwise/scale_shift.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// `kVaries` tells whether each element has its own scale and shift.
template <bool kVaries>
HWY_INLINE void ScaleShiftRun(const float* in, int64_t count, const float* scale,
                              const float* shift, const Activation& activation, float* out) {
  const float low = activation.low();
  const float high = activation.high();
  const auto step = [&](auto d, int64_t i) HWY_ATTR {
    const auto factor = kVaries ? hn::LoadU(d, scale + i) : hn::Set(d, *scale);
    const auto addend = kVaries ? hn::LoadU(d, shift + i) : hn::Set(d, *shift);
    const auto value = hn::MulAdd(hn::LoadU(d, in + i), factor, addend);
    hn::StoreU(Between(value, hn::Set(d, low), hn::Set(d, high)), d, out + i);
  };
  const hn::ScalableTag<float> d;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) step(d, i);
  for (; i < count; ++i) step(hn::CappedTag<float, 1>(), i);
  if (activation.needs_sweep()) Activate(activation, out, count, out);
}

// A run is a contiguous range: all the channels if they are innermost, and otherwise one channel's
// elements.
void ScaleShiftRuns(const float* in, AxisSplit split, const float* scale, const float* shift,
                    const Activation& activation, float* out, int64_t begin, int64_t end) {
  for (int64_t run = begin; run < end; ++run) {
    if (split.inner == 1) {
      const int64_t at = run * split.size;
      ScaleShiftRun<true>(in + at, split.size, scale, shift, activation, out + at);
    } else {
      const int64_t at = run * split.inner;
      const int64_t c = run % split.size;
      ScaleShiftRun<false>(in + at, split.inner, scale + c, shift + c, activation, out + at);
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ScaleShiftRuns);

void ScaleShift(const float* in, AxisSplit split, const float* scale, const float* shift,
                const Activation& activation, float* out, Parallel& parallel) {
  const int64_t length = split.inner == 1 ? split.size : split.inner;
  if (length == 0) return;
  const int64_t runs = split.outer * split.size * split.inner / length;
  ForShares(parallel, runs, (1 << 14) / length, [&](int64_t begin, int64_t end, int) {
    HWY_DYNAMIC_DISPATCH(ScaleShiftRuns)(in, split, scale, shift, activation, out, begin, end);
  });
}

}  // namespace onnxd::simd
#endif
