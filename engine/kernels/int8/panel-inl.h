// The vectors of the int8 GEMM, and the shape of its panels. Include it after
// hwy/foreach_target.h.
#include <cstring>

#include "engine/kernels/int8/tile.h"

#if defined(ONNXD_KERNELS_INT8_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_INT8_PANEL_INL_H_
#undef ONNXD_KERNELS_INT8_PANEL_INL_H_
#else
#define ONNXD_KERNELS_INT8_PANEL_INL_H_
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::int8 {
namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr hn::ScalableTag<int32_t> kInts;
inline constexpr hn::ScalableTag<int16_t> kShorts;
inline constexpr hn::ScalableTag<int8_t> kWeights;
inline constexpr hn::ScalableTag<uint8_t> kBytes;
using Floats = hn::Vec<decltype(kFloats)>;
using Ints = hn::Vec<decltype(kInts)>;
using Shorts = hn::Vec<decltype(kShorts)>;
using Weights = hn::Vec<decltype(kWeights)>;
using Bytes = hn::Vec<decltype(kBytes)>;

inline constexpr int64_t kLanes = hn::MaxLanes(kInts);
inline constexpr int64_t kVectorBytes = 4 * kLanes;
inline constexpr int64_t kPanelWidth = 2 * kLanes;
inline constexpr int64_t kQuadBytes = 4 * kPanelWidth;
inline constexpr int64_t kStrip = kInt8StripColumns;

HWY_INLINE Bytes Broadcast4Bytes(const uint8_t* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return hn::BitCast(kBytes, hn::Set(kInts, word));
}

HWY_INLINE Ints AddPairs(Shorts x) {
  return hn::WidenMulPairwiseAdd(kInts, x, hn::Set(kShorts, 1));
}

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
