// What the interleaving depthwise kernels share. Include it after hwy/foreach_target.h.
#include <algorithm>
#include <cstring>

#include "engine/kernels/int8/interleaved_depthwise.h"

#if defined(ONNXD_KERNELS_INT8_INTERLEAVE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_INT8_INTERLEAVE_INL_H_
#undef ONNXD_KERNELS_INT8_INTERLEAVE_INL_H_
#else
#define ONNXD_KERNELS_INT8_INTERLEAVE_INL_H_
#endif

#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/requantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::int8 {

// One quad of each of kVectorBytes channels.
struct Quads {
  HWY_ALIGN uint8_t bytes[4][kVectorBytes];
};

HWY_INLINE void Interleave(const Bytes (&lines)[4], Quads& to) {
  Bytes quads[4];
  InterleaveBytes(lines, quads);
  ONNXD_UNROLLED for (int v = 0; v < 4; ++v) hn::Store(quads[v], kBytes, to.bytes[v]);
}

// Loads `count` channels of a pixel.
HWY_INLINE Bytes LoadChannels(const uint8_t* from, int64_t count) {
  return HWY_TARGET > HWY_AVX3 && count == kVectorBytes ? hn::LoadU(kBytes, from)
                                                        : hn::LoadN(kBytes, from, count);
}

// Copies kVectorBytes terms in the order in which Interleave leaves their channels.
template <typename T>
HWY_INLINE void Reorder(const T* from, T (&to)[4][kLanes]) {
  for (int64_t i = 0; i < kLanes; ++i) std::memcpy(&to[i % 4][i / 4 * 4], from + 4 * i, 16);
}

// The weights and terms of up to kVectorBytes channels, from `first` on.
struct Channels {
  Channels(const Int8GemmArgs& args, const ColumnTerms& terms, int64_t start)
      : first(start), count(std::min(kVectorBytes, args.b->columns)) {
    Reorder(terms.offsets + first, offsets);
    Reorder(terms.scales + first, scales);
    Reorder(terms.biases + first, biases);
    const int64_t height = args.axes[0].kernel;
    const int64_t width = args.axes[1].kernel;
    const int64_t stride = RoundUp(args.b->columns, kStrip);
    Quads* to = weights;
    for (int64_t top = 0; top < height; top += 4) {
      for (int64_t x = 0; x < width; ++x) {
        Bytes lines[4];
        ONNXD_UNROLLED for (int y = 0; y < 4; ++y) {
          lines[y] = hn::Zero(kBytes);
          if (top + y >= height) continue;
          const int32_t* from =
              args.b->weights.data<int32_t>() + ((top + y) * width + x) * stride + first;
          const auto half = [](const int32_t* ints) HWY_ATTR {
            return hn::OrderedDemote2To(kShorts, hn::LoadU(kInts, ints),
                                        hn::LoadU(kInts, ints + kLanes));
          };
          lines[y] = hn::BitCast(
              kBytes, hn::OrderedDemote2To(kWeights, half(from), half(from + 2 * kLanes)));
        }
        Interleave(lines, *to++);
      }
    }
  }

  int64_t first;
  int64_t count;
  HWY_ALIGN int32_t offsets[4][kLanes];
  HWY_ALIGN float scales[4][kLanes];
  HWY_ALIGN float biases[4][kLanes];
  // [groups of four lines, columns of the window]
  Quads weights[DepthwiseTile::kMaxWindowQuads];
};

HWY_INLINE void StoreChannels(const Channels& channels, int64_t count, const ByteRounder& rounder,
                              const Ints (&sums)[4], uint8_t* out) {
  const auto part = [&](int v)
                        HWY_ATTR { return Scale(sums[v], channels.scales[v], channels.biases[v]); };
  const Bytes bytes = rounder.ByBlock(part(0), part(1), part(2), part(3));
  if (HWY_TARGET > HWY_AVX3 && count == kVectorBytes) {
    hn::StoreU(bytes, kBytes, out);
  } else {
    hn::StoreN(bytes, kBytes, out, count);
  }
}

}  // namespace onnxd::simd::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
