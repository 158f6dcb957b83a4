#include "engine/ops/conv/float64_convolution.h"

#include <algorithm>

#include "engine/base/work_meter.h"

namespace onnxd {
namespace {

using simd::WindowAxis;

constexpr int64_t kOperationsPerTask = 20'000;

// Adds the convolution of one input channel with one filter to one output channel.
class ChannelConvolution {
 public:
  ChannelConvolution(const simd::WindowAxes& axes, bool transposed, WorkMeter& meter)
      : axes_(axes), transposed_(transposed), meter_(meter) {}

  // The offsets are those of the axes before `axis`. Returns false if the run should stop.
  bool Add(const double* in, const double* filter, double* out, size_t axis = 0, int64_t in_at = 0,
           int64_t tap_at = 0, int64_t out_at = 0) {
    const WindowAxis& window = axes_[axis];
    // Windows are placed at the output positions or, if transposed, at the input positions. Their
    // taps index the other tensor.
    const int64_t places = transposed_ ? window.input : window.output;
    for (int64_t place = 0; place < places; ++place) {
      const WindowAxis::Taps taps =
          window.TapsWithin(place, 0, transposed_ ? window.output : window.input);
      if (meter_.ShouldStop(taps.count + 1)) return false;
      for (int64_t tap = taps.first; tap < taps.first + taps.count; ++tap) {
        const int64_t other = window.start(place) + tap * window.dilation;
        const int64_t i = in_at * window.input + (transposed_ ? place : other);
        const int64_t o = out_at * window.output + (transposed_ ? other : place);
        const int64_t t = tap_at * window.kernel + tap;
        if (axis + 1 == axes_.size()) {
          out[o] += in[i] * filter[t];
        } else if (!Add(in, filter, out, axis + 1, i, t, o)) {
          return false;
        }
      }
    }
    return true;
  }

 private:
  const simd::WindowAxes& axes_;
  bool transposed_;
  WorkMeter& meter_;
};

absl::Status Convolve(const simd::ConvShape& shape, const simd::ConvWeights& sizes, bool transposed,
                      RunContext& run) {
  const int64_t in_pixels = Product(shape.axes, &WindowAxis::input);
  const int64_t out_pixels = Product(shape.axes, &WindowAxis::output);
  const auto* bias = run.input<double>(Convolution::kBias);
  const auto convolve_planes = [&](int64_t begin, int64_t end, int) {
    WorkMeter meter(run.parallel());
    ChannelConvolution convolution(shape.axes, transposed, meter);
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t channel = plane % sizes.out_channels();
      const int64_t first_input = channel / sizes.outputs * sizes.inputs;
      double* out = run.output<double>(0) + plane * out_pixels;
      std::fill_n(out, out_pixels, bias != nullptr ? bias[channel] : 0);
      for (int64_t i = 0; i < sizes.inputs; ++i) {
        const int64_t input = plane / sizes.out_channels() * sizes.in_channels() + first_input + i;
        const int64_t filter = transposed
                                   ? (first_input + i) * sizes.outputs + channel % sizes.outputs
                                   : channel * sizes.inputs + i;
        if (!convolution.Add(run.input<double>(Convolution::kImage) + input * in_pixels,
                             run.input<double>(Convolution::kWeights) + filter * sizes.taps, out)) {
          return;
        }
      }
    }
  };
  const int64_t plane_cost = MultiplySizes(out_pixels, sizes.inputs * sizes.taps + 1);
  run.parallel().ForRanges(shape.batch * sizes.out_channels(), kOperationsPerTask / plane_cost,
                           convolve_planes);
  return run.CheckInterrupt();
}

}  // namespace

Kernel Float64Convolution::Prepare(const PrepareContext& ctx) const {
  const Shape& weights = ctx.input(Convolution::kWeights).shape;
  return [shape = geometry_.GeometryOf(ctx.input(Convolution::kImage).shape, weights),
          sizes = geometry_.SizesOf(weights), transposed = geometry_.options().transposed](
             RunContext& run) { return Convolve(shape, sizes, transposed, run); };
}

}  // namespace onnxd
