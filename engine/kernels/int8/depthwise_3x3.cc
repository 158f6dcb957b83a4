// A 3x3 int8 depthwise convolution that slides along each line. It interleaves each input column
// once, in registers, and adds it to the sums of every window that holds it.
#include <algorithm>

#include "engine/kernels/int8/interleaved_depthwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/depthwise_3x3.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/dot-inl.h"
#include "engine/kernels/int8/interleave-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

// The three input lines under a line of outputs.
struct WindowLines {
  // Only AVX-512 is given fewer channels than fill a vector.
  HWY_INLINE int64_t count() const { return HWY_TARGET <= HWY_AVX3 ? channels : kVectorBytes; }

  HWY_INLINE void LoadColumn(int64_t x, Bytes (&quads)[4]) const {
    const bool inside = static_cast<uint64_t>(x) < static_cast<uint64_t>(width);
    Bytes lines[4];
    ONNXD_UNROLLED for (int i = 0; i < 3; ++i) {
      const uint8_t* from = HWY_LIKELY(inside) ? starts[i] + x * strides[i] : padding;
      lines[i] = hn::Xor(LoadChannels(from, count()), flip);
    }
    hwy::Prefetch(starts[2] + x * strides[2] + ahead);
    hwy::Prefetch(starts[1] + x * strides[1] + ahead);
    lines[3] = lines[2];  // Its weights are 0.
    InterleaveBytes(lines, quads);
  }

  Bytes flip;
  // A line of padding is one pixel, with a stride of 0.
  const uint8_t* starts[3];
  int64_t strides[3];
  const uint8_t* padding;
  // From a pixel to the one that the next line of outputs reads instead.
  int64_t ahead;
  int64_t width;
  int64_t channels;
};

// Without dot products, a quad is multiplied as two pairs of int16: its even and its odd bytes. The
// odd weights are kept after the three columns' even ones.
void SplitEvenAndOdd(Channels& channels) {
  for (int tap = 0; tap < 3; ++tap) {
    for (int v = 0; v < 4; ++v) {
      uint8_t* even = channels.weights[tap].bytes[v];
      const Shorts both = hn::BitCast(kShorts, hn::Load(kBytes, even));
      hn::Store(hn::BitCast(kBytes, hn::ShiftRight<8>(hn::ShiftLeft<8>(both))), kBytes, even);
      hn::Store(hn::BitCast(kBytes, hn::ShiftRight<8>(both)), kBytes,
                channels.weights[3 + tap].bytes[v]);
    }
  }
}

template <bool kHasDots>
HWY_INLINE Ints AddTap(Ints sums, Bytes quads, const Channels& channels, int tap, int v) {
  const Bytes weights = hn::Load(kBytes, channels.weights[tap].bytes[v]);
  if constexpr (kHasDots) {
    DotAccumulate(quads, hn::BitCast(kWeights, weights), sums);
  } else {
    const hn::RebindToUnsigned<decltype(kShorts)> words;
    const auto both = hn::BitCast(words, quads);
    WideAccumulate(hn::BitCast(kShorts, hn::And(both, hn::Set(words, 0xff))),
                   hn::BitCast(kShorts, weights), sums);
    WideAccumulate(hn::BitCast(kShorts, hn::ShiftRight<8>(both)),
                   hn::BitCast(kShorts, hn::Load(kBytes, channels.weights[3 + tap].bytes[v])),
                   sums);
  }
  return sums;
}

// Computes `pixels` outputs, of which the first has its window at input column `x`.
template <bool kHasDots, int kStride>
void SlideAlongLine(const WindowLines& shared_lines, const Channels& HWY_RESTRICT channels,
                    const ByteRounder& HWY_RESTRICT rounder, int64_t x, int64_t pixels,
                    uint8_t* HWY_RESTRICT out, int64_t out_stride) {
  const WindowLines lines = shared_lines;  // A copy that no store can alias.
  Bytes column[4];
  const auto add = [&](Ints sums, int tap, int v)
                       HWY_ATTR { return AddTap<kHasDots>(sums, column[v], channels, tap, v); };
  const auto start = [&](int v)
                         HWY_ATTR { return add(hn::Load(kInts, channels.offsets[v]), 0, v); };
  // The sums of the windows that have had one column so far, and two.
  Ints one[4];
  Ints two[4];
  const auto add_middle_column = [&]() HWY_ATTR __attribute__((always_inline)) {
    lines.LoadColumn(x++, column);
    ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
      two[v] = add(one[v], 1, v);
      if (kStride == 1) one[v] = start(v);
    }
  };
  lines.LoadColumn(x++, column);
  ONNXD_UNROLLED for (int v = 0; v < 4; ++v) one[v] = start(v);
  if (kStride == 1) add_middle_column();
  for (; pixels > 0; --pixels, out += out_stride) {
    if (kStride == 2) add_middle_column();
    lines.LoadColumn(x++, column);
    Ints sums[4];
    ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
      sums[v] = add(two[v], 2, v);
      if (kStride == 1) two[v] = add(one[v], 1, v);
      one[v] = start(v);
    }
    StoreChannels(channels, lines.count(), rounder, sums, out);
  }
}

void SlideOverTile(const Int8GemmArgs& args, const ColumnTerms& terms, const DepthwiseTile& tile) {
  const WindowAxis& y = args.axes[0];
  const WindowAxis& x = args.axes[1];
  const int64_t end_line = std::min(tile.line + DepthwiseTile::kLines, y.output);
  const int64_t pixels = std::min(DepthwiseTile::kSlidingPixels, x.output - tile.pixel);
  constexpr bool kMayUseDots = kMayHaveDots && kDotsTakeUnsigned;
  const bool has_dots = kMayUseDots && CpuHasDots();
  const auto slide =
      has_dots ? (x.stride == 1 ? SlideAlongLine<kMayUseDots, 1> : SlideAlongLine<kMayUseDots, 2>)
               : (x.stride == 1 ? SlideAlongLine<false, 1> : SlideAlongLine<false, 2>);
  const ByteRounder rounder(args.epilogue);
  const int64_t last_start = std::max<int64_t>(args.b->columns - kVectorBytes, 0);
  for (int64_t next = 0; next < args.b->columns; next += kVectorBytes) {
    // The last step may recompute some channels.
    Channels channels(args, terms, std::min(next, last_start));
    if (!has_dots) SplitEvenAndOdd(channels);
    WindowLines lines = {.flip = hn::Set(kBytes, args.a_quantization.flip()),
                         .padding = terms.padding,
                         .ahead = std::min(y.stride, y.input) * x.input * args.a_stride,
                         .width = x.input,
                         .channels = channels.count};
    for (int64_t line = tile.line; line < end_line; ++line) {
      for (int i = 0; i < 3; ++i) {
        const int64_t row = y.start(line) + i * y.dilation;
        const bool inside = row >= 0 && row < y.input;
        lines.starts[i] = inside ? args.a + (tile.image * y.input + row) * x.input * args.a_stride +
                                       channels.first
                                 : terms.padding;
        lines.strides[i] = inside ? args.a_stride : 0;
      }
      const int64_t first = (tile.image * y.output + line) * x.output + tile.pixel;
      slide(lines, channels, rounder, x.start(tile.pixel), pixels,
            static_cast<uint8_t*>(args.c) + first * args.c_stride + channels.first, args.c_stride);
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(SlideOverTile);

void SlideDepthwise3x3(const Int8GemmArgs& args, const ColumnTerms& terms,
                       const DepthwiseTile& tile) {
  HWY_DYNAMIC_DISPATCH(SlideOverTile)(args, terms, tile);
}

}  // namespace onnxd::simd
#endif
