// Each lane keeps one input channel, as in a depthwise convolution, and the sums rotate through the
// lanes of their group. After one turn every sum has met all the inputs of its group, and is back
// in its own lane. That takes one shuffle for nine FMAs, and no lane is idle.
#include "engine/kernels/conv/grouped.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/common/tasks.h"
#include "engine/weights/shared_weights.h"

#ifndef ONNXD_KERNELS_GROUPED_ONCE_
#define ONNXD_KERNELS_GROUPED_ONCE_
namespace onnxd::simd {

// The number of neighbouring outputs of a line that are computed at once.
constexpr int kGroupedPixels = 7;

// A part of up to GroupedLines() neighbouring output lines.
struct GroupedBand {
  WindowAxis y;
  WindowAxis x;
  int64_t channels;
  int64_t group_width;
  // The whole image.
  const float* in;
  // [vectors of channels, rotations, taps, lanes]
  const float* weights;
  const float* bias;
  Activation activation;
  int64_t first_line;
  int64_t lines;
  // Output pixels [begin, end) of each line are written. `out` and `residual` start at the first of
  // them.
  int64_t begin;
  int64_t end;
  const float* residual;
  float* out;
};

}  // namespace onnxd::simd
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/conv/grouped.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = hn::MaxLanes(D());
constexpr int kPixels = kGroupedPixels;

// The sums of one line are too few to hide the latency of a turn, but two need 32 registers.
constexpr int kLines = HWY_TARGET <= HWY_AVX3 ? 2 : 1;

int64_t GroupedLanes() { return kLanes; }
int64_t GroupedLines() { return kLines; }

// The outputs' windows are copied to the stack, where they start kStep rows and columns apart. A
// step of 1 or 2 is the stride. With 3 they do not overlap, which suits any stride and dilation.
template <int kStep>
constexpr int kRows = (kLines - 1) * kStep + 3;
template <int kStep>
constexpr int kColumns = (kPixels - 1) * kStep + 3;

// Adds one vector of channels of the copied windows to the sums.
template <int kStep>
HWY_INLINE void Turn(const float* windows, const float* weights, int64_t group_width,
                     V (&sums)[kLines][kPixels]) {
  const D d;
  const hn::RebindToSigned<D> ints;
  const auto lane = hn::Iota(ints, 0);
  const auto within = hn::Set(ints, static_cast<int32_t>(group_width - 1));
  const auto next = hn::IndicesFromVec(
      d, hn::Or(hn::AndNot(within, lane), hn::And(within, hn::Add(lane, hn::Set(ints, 1)))));
  ONNXD_ROLLED for (int64_t rotation = 0; rotation < group_width; ++rotation) {
    // Otherwise GCC loads the windows before the loop, and spills them again.
    asm volatile("" : "+r"(windows) : : "memory");
    ONNXD_UNROLLED for (int y = 0; y < 3; ++y) {
      V taps[3];
      ONNXD_UNROLLED for (int t = 0; t < 3; ++t, weights += kLanes) taps[t] = hn::LoadU(d, weights);
      ONNXD_UNROLLED for (int i = 0; i < kColumns<kStep>; ++i) {
        ONNXD_UNROLLED for (int l = 0; l < kLines; ++l) {
          V value = hn::Load(d, windows + ((l * kStep + y) * kColumns<kStep> + i) * kLanes);
          ONNXD_KEEP_IN_REGISTER(value);
          ONNXD_UNROLLED for (int p = 0; p < kPixels; ++p) {
            const int t = i - p * kStep;
            if (t < 0 || t >= 3) continue;
            sums[l][p] = hn::MulAdd(value, taps[t], sums[l][p]);
            ONNXD_KEEP_IN_REGISTER(sums[l][p]);
          }
        }
      }
    }
    ONNXD_UNROLLED for (auto& of_line : sums) {
      ONNXD_UNROLLED for (V& sum : of_line) sum = hn::TableLookupLanes(sum, next);
    }
  }
}

// Where entry `i` of the copied windows lies along an axis of the image, for the `count` outputs
// from `first` on. Returns a negative number for padding.
template <int kStep>
HWY_INLINE int64_t Locate(const WindowAxis& axis, int64_t first, int64_t count, int i) {
  const int64_t at =
      kStep < 3 ? axis.start(first) + i
                : axis.start(first + std::min<int64_t>(i / 3, count - 1)) + i % 3 * axis.dilation;
  return at >= 0 && at < axis.input ? at : -1;
}

// Computes up to kPixels outputs of each line, starting at `pixel`.
template <int kStep>
void ConvolveGroups(const GroupedBand& band, int64_t pixel) {
  const D d;
  const int64_t channels = band.channels;
  const int64_t lines = band.lines;
  const int64_t pixels = std::min<int64_t>(kPixels, band.end - pixel);
  const float* sources[kRows<kStep> * kColumns<kStep>];
  for (int r = 0; r < kRows<kStep>; ++r) {
    const int64_t row = Locate<kStep>(band.y, band.first_line, lines, r);
    for (int i = 0; i < kColumns<kStep>; ++i) {
      const int64_t column = Locate<kStep>(band.x, pixel, pixels, i);
      sources[r * kColumns<kStep> + i] =
          row < 0 || column < 0 ? nullptr : band.in + (row * band.x.input + column) * channels;
    }
  }
  const int64_t line_stride = band.x.output * channels;
  const float* const residual = band.residual;
  float* const out = band.out;
  for (int64_t next = 0; next < channels; next += kLanes) {
    // The last step may recompute some groups.
    const int64_t c = std::min(next, channels - kLanes);
    HWY_ALIGN float windows[std::size(sources) * kLanes];
    float* to = windows;
    for (const float* from : sources) {
      V value = hn::Zero(d);
      if (from != nullptr) {
        value = hn::LoadU(d, from + c);
        __builtin_prefetch(from + c + 2 * kLanes);
      }
      hn::Store(value, d, std::exchange(to, to + kLanes));
    }
    V sums[kLines][kPixels];
    const V bias = band.bias != nullptr ? hn::LoadU(d, band.bias + c) : hn::Zero(d);
    ONNXD_UNROLLED for (auto& of_line : sums) { ONNXD_UNROLLED for (V& sum : of_line) sum = bias; }
    Turn<kStep>(windows, band.weights + next * band.group_width * 9, band.group_width, sums);
    const V low = hn::Set(d, band.activation.low());
    const V high = hn::Set(d, band.activation.high());
    ONNXD_UNROLLED for (int l = 0; l < kLines; ++l) {
      int64_t at = l * line_stride + (pixel - band.begin) * channels + c;
      ONNXD_UNROLLED for (int p = 0; p < kPixels; ++p, at += channels) {
        if (l >= lines || p >= pixels) continue;
        V sum = sums[l][p];
        if (residual != nullptr) sum = hn::Add(sum, hn::LoadU(d, residual + at));
        hn::StoreU(Between(sum, low, high), d, out + at);
        __builtin_prefetch(out + at + 2 * kLanes);
        asm("" : "+r"(at));  // Otherwise GCC keeps an offset for each output, on the stack.
      }
    }
  }
}

void ConvolveGroupedBand(const GroupedBand& band) {
  const WindowAxis& x = band.x;
  const bool overlaps =
      x.dilation == 1 && band.y.dilation == 1 && x.stride <= 2 && band.y.stride == x.stride;
  const auto kernel = !overlaps       ? ConvolveGroups<3>
                      : x.stride == 1 ? ConvolveGroups<1>
                                      : ConvolveGroups<2>;
  for (int64_t pixel = band.begin; pixel < band.end; pixel += kPixels) kernel(band, pixel);
  if (band.activation.needs_sweep()) {
    ActivateRows(band.activation, band.out, band.lines, (band.end - band.begin) * band.channels,
                 x.output * band.channels);
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(GroupedLanes);
HWY_EXPORT(GroupedLines);
HWY_EXPORT(ConvolveGroupedBand);

namespace {

class GroupedFilter final : public Filter {
 public:
  GroupedFilter(const ConvWeights& weights, SharedWeights packed)
      : channels_(weights.in_channels()),
        group_width_(weights.inputs),
        packed_(std::move(packed)) {}

  int64_t ScratchBytes(const ConvShape&, int) const override { return 0; }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const WindowAxis& y = shape.axes[0];
    const WindowAxis& x = shape.axes[1];
    // Lines are split into pieces, so that a wide image can be parallelized and interrupted.
    constexpr int64_t kPiece = 16 * kGroupedPixels;
    const int64_t pieces = CeilDiv(x.output, kPiece);
    const int64_t lines = HWY_DYNAMIC_DISPATCH(GroupedLines)();
    const int64_t bands = CeilDiv(y.output, lines);
    const int64_t work = lines * std::min(kPiece, x.output) * channels_ * group_width_ * 9;
    const int64_t tasks = shape.batch * bands * pieces;
    ForShares(parallel, tasks, (1 << 17) / work + 1, [&](int64_t begin, int64_t end, int) {
      WorkMeter meter(parallel);
      for (int64_t task = begin; task < end && !meter.ShouldStop(work); ++task) {
        const int64_t image = task / pieces / bands;
        const int64_t line = task / pieces % bands * lines;
        const int64_t first = task % pieces * kPiece;
        const int64_t at = ((image * y.output + line) * x.output + first) * channels_;
        HWY_DYNAMIC_DISPATCH(ConvolveGroupedBand)({
            .y = y,
            .x = x,
            .channels = channels_,
            .group_width = group_width_,
            .in = operands.in + image * y.input * x.input * channels_,
            .weights = packed_.data<float>(),
            .bias = operands.bias,
            .activation = operands.activation,
            .first_line = line,
            .lines = std::min(lines, y.output - line),
            .begin = first,
            .end = std::min(first + kPiece, x.output),
            .residual = operands.residual != nullptr ? operands.residual + at : nullptr,
            .out = operands.out + at,
        });
      }
    });
  }

 private:
  int64_t channels_;
  int64_t group_width_;
  SharedWeights packed_;
};

}  // namespace

bool HasNarrowGroups(const ConvWeights& weights) {
  const int64_t lanes = HWY_DYNAMIC_DISPATCH(GroupedLanes)();
  return weights.taps == 9 && weights.groups > 1 && weights.inputs > 1 &&
         weights.inputs == weights.outputs && lanes % weights.inputs == 0 &&
         weights.in_channels() >= lanes;
}

FilterOr PackNarrowGroups(const ConvWeights& weights) {
  const int64_t lanes = HWY_DYNAMIC_DISPATCH(GroupedLanes)();
  const int64_t channels = weights.in_channels();
  const int64_t width = weights.inputs;
  ASSIGN_OR_RETURN(const Buffer packed,
                   Buffer::Allocate(RoundUp(channels, lanes) * width * 9 * sizeof(float)));
  auto* to = packed.data<float>();
  for (int64_t next = 0; next < channels; next += lanes) {
    const int64_t first = std::min(next, channels - lanes);
    for (int64_t rotation = 0; rotation < width; ++rotation, to += 9 * lanes) {
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t input = lane % width;
        const int64_t output = first + lane - input + (input + rotation) % width;
        const float* taps = weights.data + (output * width + input) * 9;
        for (int64_t tap = 0; tap < 9; ++tap) to[tap * lanes + lane] = taps[tap];
      }
    }
  }
  return std::make_shared<GroupedFilter>(weights, ShareWeights(packed));
}

}  // namespace onnxd::simd
#endif
