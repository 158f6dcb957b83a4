// Four input lines are interleaved, so that each 32-bit lane holds a column of one channel's
// window. That is a quad, as in the GEMM, and a 3x3 window takes three dot products. Interleaving
// works within 16-byte blocks, which reorders the channels. Packing the results undoes that.
#include "engine/kernels/int8/interleaved_depthwise.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/tasks.h"

#ifndef ONNXD_KERNELS_INTERLEAVED_DEPTHWISE_ONCE_
#define ONNXD_KERNELS_INTERLEAVED_DEPTHWISE_ONCE_
namespace onnxd::simd {

// Up to kLines by kPixels outputs of one image.
struct DepthwiseTile {
  static constexpr int64_t kLines = 7;
  static constexpr int64_t kPixels = 28;
  // The most quads that a channel has in a window, and in the windows of one line of a tile.
  static constexpr int64_t kMaxWindowQuads = 32;
  static constexpr int64_t kMaxLineQuads = 128;

  int64_t image;
  int64_t line;
  int64_t pixel;
};

}  // namespace onnxd::simd
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/interleaved_depthwise.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/bounds-inl.h"
#include "engine/kernels/int8/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

// The outputs whose sums are in registers at once.
constexpr int kPixelsAtOnce = HWY_TARGET <= HWY_AVX3 ? 4 : 2;

// One quad of each of kVectorBytes channels.
struct Quads {
  HWY_ALIGN uint8_t bytes[4][kVectorBytes];
};

HWY_INLINE void Interleave(const Bytes (&lines)[4], Quads& to) {
  const auto store = [](Bytes upper, Bytes lower, uint8_t* first, uint8_t* second) HWY_ATTR {
    const Shorts a = hn::BitCast(kShorts, upper);
    const Shorts b = hn::BitCast(kShorts, lower);
    hn::Store(hn::BitCast(kBytes, hn::InterleaveLower(kShorts, a, b)), kBytes, first);
    hn::Store(hn::BitCast(kBytes, hn::InterleaveUpper(kShorts, a, b)), kBytes, second);
  };
  store(hn::InterleaveLower(kBytes, lines[0], lines[1]),
        hn::InterleaveLower(kBytes, lines[2], lines[3]), to.bytes[0], to.bytes[1]);
  store(hn::InterleaveUpper(kBytes, lines[0], lines[1]),
        hn::InterleaveUpper(kBytes, lines[2], lines[3]), to.bytes[2], to.bytes[3]);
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
  const auto inside = hn::FirstN(kBytes, count);
  for (int64_t i = begin; i < end; ++i) {
    ONNXD_UNROLLED for (int line = 0; line < 4; ++line) {
      if (starts[line] == nullptr) continue;
      const uint8_t* from = starts[line] + (left + i) * stride;
      lines[line] = hn::Xor(flip, HWY_TARGET <= HWY_AVX3  ? hn::MaskedLoad(inside, kBytes, from)
                                  : count == kVectorBytes ? hn::LoadU(kBytes, from)
                                                          : hn::LoadN(kBytes, from, count));
    }
    Interleave(lines, to[i]);
  }
}

// Computes `pixels` outputs of a line. `places` has the position in `inputs` of each quad of the
// first window.
template <bool kHasDots>
void ConvolveLine(const Int8GemmArgs& args, const Channels& channels, const Bounds& shared_bounds,
                  const Quads* inputs, std::span<const int64_t> places, int64_t pixels,
                  uint8_t* out) {
  const WindowAxis x = args.axes[1];
  const Int8Quantization output = args.epilogue.output;
  const int64_t out_stride = args.c_stride;
  const int64_t count = channels.count;
  const Bounds bounds = shared_bounds;  // A copy that no store can alias.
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
      Floats results[4];
      ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
        results[v] = bounds.Clamp(hn::MulAdd(hn::ConvertTo(kFloats, sums[p][v]),
                                             hn::Load(kFloats, channels.scales[v]),
                                             hn::Load(kFloats, channels.biases[v])));
      }
      const auto part = [&](int v) HWY_ATTR { return results[v]; };
      const Bytes bytes = RoundToBytesByBlock(part, output.unsigned_zero(), output.flip());
      if (HWY_TARGET > HWY_AVX3 && count == kVectorBytes) {
        hn::StoreU(bytes, kBytes, out + (pixel + p) * out_stride);
      } else {
        hn::StoreN(bytes, kBytes, out + (pixel + p) * out_stride, count);
      }
    }
  }
}

void ConvolveTile(const Int8GemmArgs& args, const ColumnTerms& terms, const DepthwiseTile& tile) {
  const WindowAxis& y = args.axes[0];
  const WindowAxis& x = args.axes[1];
  const int64_t end_line = std::min(tile.line + DepthwiseTile::kLines, y.output);
  const int64_t pixels = std::min(DepthwiseTile::kPixels, x.output - tile.pixel);
  const int64_t columns = (RoundUp(pixels, kPixelsAtOnce) - 1) * x.stride + x.span();
  const auto convolve =
      CpuHasDots() && kDotsTakeUnsigned ? ConvolveLine<true> : ConvolveLine<false>;
  const Bounds bounds(args.epilogue.output, args.epilogue.activation);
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
      convolve(args, channels, bounds, inputs, {places, quads}, pixels,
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

bool CanInterleaveDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms) {
  if (!args.b->depthwise || args.axes.size() != 2 || args.a == nullptr ||
      terms.b_zeros != nullptr || ElementSize(args.epilogue.type) != 1 ||
      args.epilogue.addend != nullptr) {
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
  const int64_t down = CeilDiv(args.axes[0].output, DepthwiseTile::kLines);
  const int64_t across = CeilDiv(args.axes[1].output, DepthwiseTile::kPixels);
  const int64_t images = args.rows / (args.axes[0].output * args.axes[1].output);
  const int64_t work = args.b->k * RoundUp(args.b->columns, kInt8StripColumns) *
                       DepthwiseTile::kLines *
                       std::min(DepthwiseTile::kPixels, args.axes[1].output);
  ForShares(
      parallel, images * down * across, (1 << 18) / work + 1, [&](int64_t begin, int64_t end, int) {
        WorkMeter meter(parallel);
        for (int64_t i = begin; i < end && !meter.ShouldStop(work); ++i) {
          const DepthwiseTile tile = {i / across / down, i / across % down * DepthwiseTile::kLines,
                                      i % across * DepthwiseTile::kPixels};
          HWY_DYNAMIC_DISPATCH(ConvolveTile)(args, terms, tile);
        }
      });
}

}  // namespace onnxd::simd
#endif
