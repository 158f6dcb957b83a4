// Four input lines are interleaved, so that each 32-bit lane holds a column of one channel's
// window. That is a quad, as in the GEMM, and a 3x3 window takes three dot products. Interleaving
// works within 16-byte blocks, which reorders the channels. Packing the results undoes that.
#include "engine/kernels/int8/interleaved_depthwise.h"

#include <algorithm>
#include <span>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/interleaved_depthwise.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/dot-inl.h"
#include "engine/kernels/int8/interleave-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

// The outputs whose sums are in registers at once.
constexpr int kPixelsAtOnce = HWY_TARGET <= HWY_AVX3 ? 4 : 2;

// Interleaves `columns` input pixels, as uint8, of the four lines under taps `tap` and later of the
// tile's first window.
void InterleaveLines(const Int8GemmArgs& args, const Channels& channels, const DepthwiseTile& tile,
                     int64_t tap, int64_t columns, Quads* to) {
  const WindowAxis& y = args.axes[0];
  const WindowAxis& x = args.axes[1];
  const Bytes flip = hn::Set(kBytes, args.a_quantization.flip());
  const Bytes padding = hn::Set(kBytes, args.a_quantization.unsigned_zero());
  const int64_t stride = args.a_stride;
  const int64_t count = channels.count;
  const uint8_t* starts[4];
  ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
    const int64_t row = y.start(tile.line) + (tap + i) * y.dilation;
    const bool inside = tap + i < y.kernel && row >= 0 && row < y.input;
    starts[i] = inside ? args.a + (tile.image * y.input + row) * x.input * stride + channels.first
                       : nullptr;
  }
  const int64_t left = x.start(tile.pixel);
  const int64_t begin = std::clamp<int64_t>(-left, 0, columns);
  const int64_t end = std::clamp(x.input - left, begin, columns);
  Bytes lines[4] = {padding, padding, padding, padding};
  for (int64_t i = 0; i < begin; ++i) Interleave(lines, to[i]);
  for (int64_t i = end; i < columns; ++i) Interleave(lines, to[i]);
  for (int64_t i = begin; i < end; ++i) {
    ONNXD_UNROLLED for (int line = 0; line < 4; ++line) {
      if (starts[line] == nullptr) continue;
      const uint8_t* from = starts[line] + (left + i) * stride;
      lines[line] = hn::Xor(flip, LoadChannels(from, count));
    }
    Interleave(lines, to[i]);
  }
}

// Computes `pixels` outputs of a line. `places` has the position in `inputs` of each quad of the
// first window.
template <bool kHasDots>
void ConvolveLine(const Int8GemmArgs& args, const Channels& channels,
                  const ByteRounder& shared_rounder, const Quads* inputs,
                  std::span<const int64_t> places, int64_t pixels, uint8_t* out) {
  const WindowAxis x = args.axes[1];
  const int64_t out_stride = args.c_stride;
  const int64_t count = channels.count;
  const ByteRounder rounder = shared_rounder;  // A copy that no store can alias.
  for (int64_t pixel = 0; pixel < pixels; pixel += kPixelsAtOnce) {
    Ints sums[kPixelsAtOnce][4];
    ONNXD_UNROLLED for (int p = 0; p < kPixelsAtOnce; ++p) {
      ONNXD_UNROLLED for (int v = 0; v < 4; ++v) sums[p][v] = hn::Load(kInts, channels.offsets[v]);
    }
    int64_t quad = 0;
    do {
      const Quads* window = inputs + pixel * x.stride + places[quad];
      ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
        const Weights weight =
            hn::BitCast(kWeights, hn::Load(kBytes, channels.weights[quad].bytes[v]));
        ONNXD_UNROLLED for (int p = 0; p < kPixelsAtOnce; ++p) {
          const Bytes value = hn::Load(kBytes, window[p * x.stride].bytes[v]);
          if constexpr (kHasDots) {
            DotAccumulate(value, weight, sums[p][v]);
          } else {
            sums[p][v] = hn::SumOfMulQuadAccumulate(kInts, value, weight, sums[p][v]);
          }
        }
      }
    } while (++quad < std::ssize(places));
    ONNXD_UNROLLED for (int p = 0; p < kPixelsAtOnce; ++p) {
      if (pixel + p >= pixels) continue;
      StoreChannels(channels, count, rounder, sums[p], out + (pixel + p) * out_stride);
    }
  }
}

int64_t MinSlidingChannels() { return HWY_TARGET <= HWY_AVX3 ? 1 : kVectorBytes; }

void ConvolveTile(const Int8GemmArgs& args, const ColumnTerms& terms, const DepthwiseTile& tile) {
  const WindowAxis& y = args.axes[0];
  const WindowAxis& x = args.axes[1];
  const int64_t end_line = std::min(tile.line + DepthwiseTile::kLines, y.output);
  const int64_t pixels = std::min(DepthwiseTile::kPixels, x.output - tile.pixel);
  const int64_t columns = (RoundUp(pixels, kPixelsAtOnce) - 1) * x.stride + x.span();
  const auto convolve =
      CpuHasDots() && kDotsTakeUnsigned ? ConvolveLine<true> : ConvolveLine<false>;
  const ByteRounder rounder(args.epilogue);
  // [groups of four lines, columns]
  Quads inputs[DepthwiseTile::kMaxLineQuads];
  int64_t places[DepthwiseTile::kMaxWindowQuads];
  size_t quads = 0;
  for (int64_t group = 0; 4 * group < y.kernel; ++group) {
    for (int64_t tap = 0; tap < x.kernel; ++tap)
      places[quads++] = group * columns + tap * x.dilation;
  }
  const int64_t last_start = std::max<int64_t>(args.b->columns - kVectorBytes, 0);
  for (int64_t next = 0; next < args.b->columns; next += kVectorBytes) {
    // The last step may recompute some channels.
    const Channels channels(args, terms, std::min(next, last_start));
    for (DepthwiseTile at = tile; at.line < end_line; ++at.line) {
      for (int64_t tap = 0; tap < y.kernel; tap += 4) {
        InterleaveLines(args, channels, at, tap, columns, inputs + tap / 4 * columns);
      }
      const int64_t row = (at.image * y.output + at.line) * x.output + at.pixel;
      convolve(args, channels, rounder, inputs, {places, quads}, pixels,
               static_cast<uint8_t*>(args.c) + row * args.c_stride + channels.first);
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ConvolveTile);
HWY_EXPORT(MinSlidingChannels);

bool CanInterleaveDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms) {
  if (!args.b->depthwise || args.axes.size() != 2 || args.a == nullptr ||
      terms.b_zeros != nullptr || ElementSize(args.epilogue.type) != 1 ||
      args.epilogue.addend != nullptr || !terms.rounds_in_range) {
    return false;
  }
  const WindowAxis& y = args.axes[0];
  const WindowAxis& x = args.axes[1];
  if (std::max({x.stride, x.dilation, y.dilation}) > DepthwiseTile::kMaxLineQuads) return false;
  const int64_t groups = CeilDiv(y.kernel, 4);
  return groups * x.kernel <= DepthwiseTile::kMaxWindowQuads &&
         groups * ((DepthwiseTile::kPixels - 1) * x.stride + x.span()) <=
             DepthwiseTile::kMaxLineQuads;
}

void RunInterleavedDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms,
                             Parallel& parallel) {
  const WindowAxis& x = args.axes[1];
  const bool slides = args.axes[0].kernel == 3 && x.kernel == 3 && x.stride <= 2 &&
                      x.dilation == 1 &&
                      args.b->columns >= HWY_DYNAMIC_DISPATCH(MinSlidingChannels)();
  const int64_t pixels = slides ? DepthwiseTile::kSlidingPixels : DepthwiseTile::kPixels;
  const auto convolve = slides ? SlideDepthwise3x3 : HWY_DYNAMIC_POINTER(ConvolveTile);
  const int64_t down = CeilDiv(args.axes[0].output, DepthwiseTile::kLines);
  const int64_t across = CeilDiv(x.output, pixels);
  const int64_t images = args.rows / (args.axes[0].output * x.output);
  const int64_t work = args.b->k * RoundUp(args.b->columns, kInt8StripColumns) *
                       DepthwiseTile::kLines * std::min(pixels, x.output);
  ForShares(
      parallel, images * down * across, (1 << 18) / work + 1, [&](int64_t begin, int64_t end, int) {
        WorkMeter meter(parallel);
        for (int64_t i = begin; i < end && !meter.ShouldStop(work); ++i) {
          const DepthwiseTile tile = {i / across / down, i / across % down * DepthwiseTile::kLines,
                                      i % across * pixels};
          convolve(args, terms, tile);
        }
      });
}

}  // namespace onnxd::simd
#endif
