// A depthwise convolution, one line of output at a time.
#include <algorithm>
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
  return x.kernel == 7 && x.stride == 1 ? ConvolvePixels<AnyD, 7, 1> : nullptr;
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

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ConvolveLineOnTarget);

namespace {

class DepthwiseFilter final : public Filter {
 public:
  DepthwiseFilter(int64_t channels, SharedWeights packed)
      : channels_(channels), packed_(std::move(packed)) {}

  int64_t ScratchBytes(const ConvShape&, int) const override { return 0; }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const WindowAxis y = shape.axes.size() == 2 ? shape.axes[0] : WindowAxis();
    const WindowAxis& x = shape.axes.back();
    // Lines are split into pieces of this many pixels, so that long sequences can be parallelized.
    constexpr int64_t kPiece = 252;
    const int64_t pieces = CeilDiv(x.output, kPiece);
    const int64_t work = std::min(kPiece, x.output) * packed_.size() / 4;
    const int64_t grain = (1 << 16) / work + 1;
    const int64_t tasks = shape.batch * y.output * pieces;
    ForShares(parallel, tasks, grain, [&](int64_t begin, int64_t end, int) {
      WorkMeter meter(parallel);
      for (int64_t task = begin; task < end; ++task) {
        if (meter.ShouldStop(work)) return;
        const int64_t line = task / pieces;
        const int64_t first = task % pieces * kPiece;
        const WindowAxis::Taps taps = y.TapsInside(line % y.output);
        const int64_t tap = taps.count > 0 ? taps.first : 0;
        const int64_t top = taps.count > 0 ? y.start(line % y.output) + tap * y.dilation : 0;
        HWY_DYNAMIC_DISPATCH(ConvolveLineOnTarget)({
            .x = x,
            .channels = channels_,
            .in = operands.in + (line / y.output * y.input + top) * x.input * channels_,
            .lines = taps.count,
            .line_stride = std::min(y.dilation, y.input) * x.input * channels_,
            .weights = packed_.data<float>() + tap * x.kernel * channels_,
            .bias = operands.bias,
            .activation = operands.activation,
            .begin = first,
            .end = std::min(first + kPiece, x.output),
            .out = operands.out + (line * x.output + first) * channels_,
        });
      }
    });
  }

 private:
  int64_t channels_;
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
  return std::make_shared<DepthwiseFilter>(weights.groups, ShareWeights(packed));
}

}  // namespace onnxd::simd
#endif
