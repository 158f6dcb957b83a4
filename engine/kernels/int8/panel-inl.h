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

// Makes quads of four rows. Within each 16-byte block, quads[v] gets columns 4v to 4v + 3.
HWY_INLINE void InterleaveBytes(const Bytes (&rows)[4], Bytes (&quads)[4]) {
  const auto join = [](Bytes upper, Bytes lower, Bytes& first, Bytes& second) HWY_ATTR {
    const Shorts a = hn::BitCast(kShorts, upper);
    const Shorts b = hn::BitCast(kShorts, lower);
    first = hn::BitCast(kBytes, hn::InterleaveLower(kShorts, a, b));
    second = hn::BitCast(kBytes, hn::InterleaveUpper(kShorts, a, b));
  };
  join(hn::InterleaveLower(kBytes, rows[0], rows[1]), hn::InterleaveLower(kBytes, rows[2], rows[3]),
       quads[0], quads[1]);
  join(hn::InterleaveUpper(kBytes, rows[0], rows[1]), hn::InterleaveUpper(kBytes, rows[2], rows[3]),
       quads[2], quads[3]);
}

HWY_INLINE Ints AddPairs(Shorts x) {
  return hn::WidenMulPairwiseAdd(kInts, x, hn::Set(kShorts, 1));
}

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
