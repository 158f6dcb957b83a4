#include "engine/kernels/image/blend_rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/image/blend_rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Blends kVectors adjacent vectors, which share the load of each weight.
template <int kVectors, typename D>
HWY_INLINE void BlendVectors(D d, const uint8_t* rows, int64_t stride,
                             std::span<const int32_t> weights, uint8_t* out) {
  const hn::Rebind<uint8_t, D> bytes;
  const int64_t lanes = hn::Lanes(d);
  hn::Vec<D> sums[kVectors];
  for (auto& sum : sums) sum = hn::Set(d, 1 << (kBlendWeightBits - 1));
  for (size_t r = 0; r < weights.size(); ++r) {
    const auto weight = hn::Set(d, weights[r]);
    for (int v = 0; v < kVectors; ++v) {
      const auto samples = hn::PromoteTo(d, hn::LoadU(bytes, rows + r * stride + v * lanes));
      sums[v] = hn::Add(sums[v], hn::Mul(samples, weight));
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<kBlendWeightBits>(sums[v])), bytes,
               out + v * lanes);
  }
}

void BlendRowsLoop(const uint8_t* rows, int64_t stride, std::span<const int32_t> weights,
                   int64_t count, uint8_t* out) {
  const hn::ScalableTag<int32_t> d;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + 4 * lanes <= count; i += 4 * lanes)
    BlendVectors<4>(d, rows + i, stride, weights, out + i);
  for (; i + lanes <= count; i += lanes) BlendVectors<1>(d, rows + i, stride, weights, out + i);
  for (; i < count; ++i)
    BlendVectors<1>(hn::CappedTag<int32_t, 1>(), rows + i, stride, weights, out + i);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(BlendRowsLoop);

void BlendRows(const uint8_t* rows, int64_t stride, std::span<const int32_t> weights, int64_t count,
               uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(BlendRowsLoop)(rows, stride, weights, count, out);
}

}  // namespace onnxd::simd
#endif
