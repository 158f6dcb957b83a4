// A depthwise convolution, one line of output at a time, or a few where registers allow.
#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/filter.h"
#include "engine/kernels/movement/transpose.h"

#ifndef ONNXD_KERNELS_DEPTHWISE_ONCE_
#define ONNXD_KERNELS_DEPTHWISE_ONCE_
namespace onnxd::simd {

struct DepthwiseLine {
  WindowAxis x;
  int64_t channels;
  // The input lines under the window, excluding padding.
  const float* in;
  int64_t lines;
  int64_t line_stride;
  // [lines, x.kernel, channels]
  const float* weights;
  const float* bias;
  Activation activation;
  // Output pixels [begin, end) are written, the first of them at `out`.
  int64_t begin;
  int64_t end;
  float* out;
};

// Neighbouring output lines, which share most of their input lines.
struct DepthwiseBand {
  // Its `in`, `lines` and `weights` are those of a whole image and a whole window.
  DepthwiseLine line;
  int64_t kernel_lines;
  // The input line under the top of the first window, which is negative in the padding.
  int64_t top;
  int64_t output_lines;
};

}  // namespace onnxd::simd
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/conv/depthwise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/elementwise/activation-inl.h"
#include "engine/weights/shared_weights.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(D());

// Neighbouring outputs share their inputs. Seven accumulators and a line of seven taps fit in 16
// registers.
constexpr int kPixels = 7;

// Computes kPixels outputs starting at `pixel`. Needs at least one full vector of channels. At most
// half a window at either end may be padding.
template <class AnyD, int kTaps, int kStride>
void ConvolvePixels(const DepthwiseLine& line, int64_t pixel) {
  using V = hn::Vec<AnyD>;
  constexpr int kColumns = (kPixels - 1) * kStride + kTaps;
  constexpr int kMargin = kTaps / 2;
  const AnyD d;
  const int64_t lanes = hn::Lanes(d);
  const int64_t channels = line.channels;
  const int64_t start = line.x.start(pixel);
  const int64_t first_inside = -start;
  const int64_t end_inside = line.x.input - start;
  const V low = hn::Set(d, line.activation.low());
  const V high = hn::Set(d, line.activation.high());
  const float* const in = line.in + start * channels;
  const float* const all_weights = line.weights;
  const float* const biases = line.bias;
  float* const out = line.out + (pixel - line.begin) * channels;
  const int64_t lines = line.lines;
  const int64_t line_stride = line.line_stride;

  for (int64_t next = 0; next < channels; next += lanes) {
    // The last step may recompute some channels.
    const int64_t c = std::min(next, channels - lanes);
    V sums[kPixels];
    const V bias = biases ? hn::LoadU(d, biases + c) : hn::Zero(d);
    ONNXD_UNROLLED for (V& sum : sums) sum = bias;
    const float* weights = all_weights + c;
    const float* from = in + c;
    for (int64_t y = 0; y < lines; ++y, from += line_stride) {
      V taps[kTaps];
      ONNXD_UNROLLED for (int t = 0; t < kTaps; ++t, weights += channels) {
        taps[t] = hn::LoadU(d, weights);
      }
      ONNXD_UNROLLED for (int i = 0; i < kColumns; ++i) {
        if ((i < kMargin && i < first_inside) || (i >= kColumns - kMargin && i >= end_inside)) {
          continue;
        }
        V value = hn::LoadU(d, from + i * channels);
        ONNXD_KEEP_IN_REGISTER(value);
        ONNXD_UNROLLED for (int p = 0; p < kPixels; ++p) {
          const int t = i - p * kStride;
          if (t >= 0 && t < kTaps) sums[p] = hn::MulAdd(value, taps[t], sums[p]);
        }
      }
    }
    ONNXD_UNROLLED for (int p = 0; p < kPixels; ++p) {
      hn::StoreU(Between(sums[p], low, high), d, out + p * channels + c);
    }
  }
}

// The generic path for any window: computes `kVectors` vectors of channels of one pixel, starting
// at channel `c`.
template <int kVectors, class AnyD>
HWY_INLINE void ConvolveChannels(AnyD d, const DepthwiseLine& line, int64_t pixel,
                                 WindowAxis::Taps taps, int64_t c) {
  const int64_t lanes = hn::Lanes(d);
  const int64_t channels = line.channels;
  hn::Vec<AnyD> sums[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    sums[v] = line.bias ? hn::LoadU(d, line.bias + c + v * lanes) : hn::Zero(d);
  }
  for (int64_t y = 0; y < line.lines; ++y) {
    for (int64_t t = taps.first; t < taps.first + taps.count; ++t) {
      const int64_t x = line.x.start(pixel) + t * line.x.dilation;
      const float* in = line.in + y * line.line_stride + x * channels + c;
      const float* weights = line.weights + (y * line.x.kernel + t) * channels + c;
      for (int v = 0; v < kVectors; ++v) {
        sums[v] =
            hn::MulAdd(hn::LoadU(d, in + v * lanes), hn::LoadU(d, weights + v * lanes), sums[v]);
      }
    }
  }
  const auto low = hn::Set(d, line.activation.low());
  const auto high = hn::Set(d, line.activation.high());
  float* out = line.out + (pixel - line.begin) * channels + c;
  for (int v = 0; v < kVectors; ++v) hn::StoreU(Between(sums[v], low, high), d, out + v * lanes);
}

void ConvolvePixel(const DepthwiseLine& line, int64_t pixel) {
  const WindowAxis::Taps taps = line.x.TapsInside(pixel);
  int64_t c = 0;
  for (; c + 4 * kLanes <= line.channels; c += 4 * kLanes) {
    ConvolveChannels<4>(D(), line, pixel, taps, c);
  }
  for (; c + kLanes <= line.channels; c += kLanes) ConvolveChannels<1>(D(), line, pixel, taps, c);
  for (; c + 4 <= line.channels; c += 4) {
    ConvolveChannels<1>(hn::Full128<float>(), line, pixel, taps, c);
  }
  for (; c < line.channels; ++c) {
    ConvolveChannels<1>(hn::CappedTag<float, 1>(), line, pixel, taps, c);
  }
}

using PixelsKernel = void (*)(const DepthwiseLine&, int64_t);

// Returns null if the window has no specialized kernel.
template <class AnyD>
PixelsKernel KernelFor(const WindowAxis& x) {
  const int64_t overhang = std::max(x.pad_begin, x.start(x.output - 1) + x.kernel - x.input);
  if (x.dilation != 1 || x.stride > 2 || overhang > x.kernel / 2) return nullptr;
  if (x.kernel == 3) return x.stride == 1 ? ConvolvePixels<AnyD, 3, 1> : ConvolvePixels<AnyD, 3, 2>;
  if (x.kernel == 5) return x.stride == 1 ? ConvolvePixels<AnyD, 5, 1> : ConvolvePixels<AnyD, 5, 2>;
  if (x.kernel == 7) return x.stride == 1 ? ConvolvePixels<AnyD, 7, 1> : ConvolvePixels<AnyD, 7, 2>;
  if (x.kernel == 9) return x.stride == 1 ? ConvolvePixels<AnyD, 9, 1> : ConvolvePixels<AnyD, 9, 2>;
  return nullptr;
}

void ConvolveLineOnTarget(const DepthwiseLine& line) {
  PixelsKernel kernel = KernelFor<D>(line.x);
  if (line.channels < kLanes) kernel = KernelFor<hn::Full128<float>>(line.x);
  if (kernel != nullptr && line.end - line.begin >= kPixels && line.channels >= 4) {
    for (int64_t pixel = line.begin; pixel < line.end; pixel += kPixels) {
      // The last step may recompute some pixels.
      kernel(line, std::min(pixel, line.end - kPixels));
    }
  } else {
    for (int64_t pixel = line.begin; pixel < line.end; ++pixel) ConvolvePixel(line, pixel);
  }
  if (line.activation.needs_sweep()) {
    Activate(line.activation, line.out, (line.end - line.begin) * line.channels, line.out);
  }
}

// One line at a time is bound by its loads, since the image is in the L2 cache. With 32 registers,
// the sums of this many lines fit beside a line of inputs.
constexpr int BandLines(int64_t taps) { return taps == 3 ? 3 : 2; }

// Computes kPixels outputs of each line of a band, starting at `pixel`. Both strides are 1. Padding
// is multiplied as zeros, so the weights must be finite.
template <int kTaps>
void ConvolveBandPixels(const DepthwiseBand& band, int64_t pixel) {
  using V = hn::Vec<D>;
  constexpr int kLines = BandLines(kTaps);
  constexpr int kColumns = kPixels - 1 + kTaps;
  constexpr int kMargin = kTaps / 2;
  const D d;
  const DepthwiseLine& line = band.line;
  const int64_t channels = line.channels;
  const int64_t start = line.x.start(pixel);
  const int64_t end_inside = line.x.input - start;
  const int64_t output_lines = band.output_lines;
  const uint64_t kernel_lines = band.kernel_lines;
  const int64_t first_y = std::max<int64_t>(-band.top, 0);
  const int64_t end_y = std::min(band.kernel_lines + output_lines - 1, line.lines - band.top);
  for (int64_t next = 0; next < channels; next += kLanes) {
    // The last step may recompute some channels.
    const int64_t c = std::min(next, channels - kLanes);
    V sums[kLines][kPixels];
    const V bias = line.bias ? hn::LoadU(d, line.bias + c) : hn::Zero(d);
    ONNXD_UNROLLED for (auto& of_line : sums) { ONNXD_UNROLLED for (V& sum : of_line) sum = bias; }
    ONNXD_ROLLED for (int64_t y = first_y; y < end_y; ++y) {
      int64_t at = (band.top + y) * line.line_stride + start * channels + c;
      V values[kColumns];
      ONNXD_UNROLLED for (int i = 0; i < kColumns; ++i, at += channels) {
        const bool is_padding =
            (i < kMargin && i < -start) || (i >= kColumns - kMargin && i >= end_inside);
        values[i] = is_padding ? hn::Zero(d) : hn::LoadU(d, line.in + at);
        asm("" : "+r"(at));  // Otherwise GCC keeps an offset for each column, on the stack.
      }
      ONNXD_UNROLLED for (int l = 0; l < kLines; ++l) {
        if (static_cast<uint64_t>(y - l) >= kernel_lines || l >= output_lines) continue;
        const float* weights = line.weights + (y - l) * kTaps * channels + c;
        ONNXD_UNROLLED for (int t = 0; t < kTaps; ++t, weights += channels) {
          const V tap = hn::LoadU(d, weights);
          ONNXD_UNROLLED for (int p = 0; p < kPixels; ++p) {
            sums[l][p] = hn::MulAdd(values[p + t], tap, sums[l][p]);
            ONNXD_KEEP_IN_REGISTER(sums[l][p]);
          }
        }
      }
    }
    const V low = hn::Set(d, line.activation.low());
    const V high = hn::Set(d, line.activation.high());
    ONNXD_UNROLLED for (int l = 0; l < kLines; ++l) {
      if (l >= output_lines) continue;
      float* const out = line.out;
      int64_t at = (l * line.x.output + pixel - line.begin) * channels + c;
      ONNXD_UNROLLED for (int p = 0; p < kPixels; ++p, at += channels) {
        hn::StoreU(Between(sums[l][p], low, high), d, out + at);
        asm("" : "+r"(at));
      }
    }
  }
}

// The number of lines that ConvolveBand takes at once, or 1 if it does not suit the window.
int64_t LinesInBand(const WindowAxis& y, const WindowAxis& x, int64_t channels) {
  const bool suits = HWY_TARGET <= HWY_AVX3 && y.stride == 1 && y.dilation == 1 && y.kernel > 1 &&
                     x.stride == 1 && x.kernel <= 7 && x.output >= kPixels && channels >= kLanes &&
                     KernelFor<D>(x) != nullptr;
  return suits ? BandLines(x.kernel) : 1;
}

void ConvolveBand([[maybe_unused]] const DepthwiseBand& band) {
  if constexpr (HWY_TARGET <= HWY_AVX3) {
    const DepthwiseLine& line = band.line;
    const auto kernel = line.x.kernel == 3   ? ConvolveBandPixels<3>
                        : line.x.kernel == 5 ? ConvolveBandPixels<5>
                                             : ConvolveBandPixels<7>;
    for (int64_t pixel = line.begin; pixel < line.end; pixel += kPixels) {
      kernel(band, std::min(pixel, line.end - kPixels));
    }
    if (line.activation.needs_sweep()) {
      ActivateRows(line.activation, line.out, band.output_lines,
                   (line.end - line.begin) * line.channels, line.x.output * line.channels);
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ConvolveLineOnTarget);
HWY_EXPORT(LinesInBand);
HWY_EXPORT(ConvolveBand);

namespace {

class DepthwiseFilter final : public Filter {
 public:
  DepthwiseFilter(int64_t channels, bool finite, SharedWeights packed)
      : channels_(channels), finite_(finite), packed_(std::move(packed)) {}

  int64_t ScratchBytes(const ConvShape&, int) const override { return 0; }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const WindowAxis y = shape.axes.size() == 2 ? shape.axes[0] : WindowAxis();
    const WindowAxis& x = shape.axes.back();
    const int64_t band_lines = finite_ ? HWY_DYNAMIC_DISPATCH(LinesInBand)(y, x, channels_) : 1;
    const int64_t bands = CeilDiv(y.output, band_lines);
    // Lines are split into even pieces of up to this many pixels, so that long sequences can be
    // parallelized.
    constexpr int64_t kPiece = 252;
    const int64_t pieces = CeilDiv(x.output, kPiece);
    const int64_t work = band_lines * std::min(kPiece, x.output) * packed_.size() / 4;
    const int64_t grain = (1 << 16) / work + 1;
    ForShares(parallel, shape.batch * bands * pieces, grain, [&](int64_t begin, int64_t end, int) {
      WorkMeter meter(parallel);
      for (int64_t task = begin; task < end; ++task) {
        if (meter.ShouldStop(work)) return;
        const int64_t image = task / pieces / bands;
        const int64_t row = task / pieces % bands * band_lines;
        const auto piece_start = [&](int64_t piece) {
          return piece * (x.output / pieces) + std::min(piece, x.output % pieces);
        };
        const int64_t first = piece_start(task % pieces);
        DepthwiseLine line = {
            .x = x,
            .channels = channels_,
            .in = operands.in + image * y.input * x.input * channels_,
            .lines = y.input,
            .line_stride = std::min(y.dilation, y.input) * x.input * channels_,
            .weights = packed_.data<float>(),
            .bias = operands.bias,
            .activation = operands.activation,
            .begin = first,
            .end = piece_start(task % pieces + 1),
            .out = operands.out + ((image * y.output + row) * x.output + first) * channels_,
        };
        if (band_lines > 1) {
          HWY_DYNAMIC_DISPATCH(ConvolveBand)(
              {line, y.kernel, y.start(row), std::min(band_lines, y.output - row)});
          continue;
        }
        const WindowAxis::Taps taps = y.TapsInside(row);
        line.lines = taps.count;
        if (taps.count > 0) {
          line.in += (y.start(row) + taps.first * y.dilation) * x.input * channels_;
          line.weights += taps.first * x.kernel * channels_;
        }
        HWY_DYNAMIC_DISPATCH(ConvolveLineOnTarget)(line);
      }
    });
  }

 private:
  int64_t channels_;
  // Whether every weight is finite.
  bool finite_;
  // [taps, channels]
  SharedWeights packed_;
};

}  // namespace

FilterOr PackDepthwise(const ConvWeights& weights) {
  ASSIGN_OR_RETURN(const Buffer packed,
                   Buffer::Allocate(weights.groups * weights.taps * sizeof(float)));
  Serial serial;
  Transpose(DType::kFloat32, weights.data, Shape{weights.groups, weights.taps}, Shape{1, 0},
            packed.data(), serial);
  const bool finite = std::all_of(weights.data, weights.data + weights.groups * weights.taps,
                                  [](float weight) { return std::isfinite(weight); });
  return std::make_shared<DepthwiseFilter>(weights.groups, finite, ShareWeights(packed));
}

}  // namespace onnxd::simd
#endif
