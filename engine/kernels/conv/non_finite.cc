#include "engine/kernels/conv/non_finite.h"

#include <algorithm>
#include <cmath>

#include "engine/base/status.h"
#include "engine/base/work_meter.h"

namespace onnxd::simd {
namespace {

// The transforms can also overflow on finite inputs near the largest float. Dividing those by a
// power of two gives headroom and is exact.
constexpr float kHeadroom = 4096;

}  // namespace

absl::StatusOr<NonFiniteFallback> NonFiniteFallback::Make(const ConvWeights& weights) {
  const int64_t count = weights.out_channels() * weights.inputs * weights.taps;
  ASSIGN_OR_RETURN(const Buffer signs, Buffer::Allocate(count));
  std::transform(weights.data, weights.data + count, signs.data<int8_t>(),
                 [](float weight) { return static_cast<int8_t>((weight > 0) - (weight < 0)); });
  return NonFiniteFallback(weights, ShareWeights(signs));
}

int64_t NonFiniteFallback::FindTerms(const ConvShape& shape, const float* in, int64_t pixel,
                                     int64_t group, Term* terms) const {
  const WindowAxis& down = shape.axes[0];
  const WindowAxis& across = shape.axes[1];
  const int64_t line = pixel / across.output;
  const int64_t image = line / down.output;
  int64_t count = 0;
  for (int64_t tap = 0; tap < sizes_.taps; ++tap) {
    const int64_t y = down.start(line % down.output) + tap / across.kernel * down.dilation;
    const int64_t x = across.start(pixel % across.output) + tap % across.kernel * across.dilation;
    if (y < 0 || y >= down.input || x < 0 || x >= across.input) continue;
    const int64_t source = (image * down.input + y) * across.input + x;
    const float* values = in + source * sizes_.in_channels() + group * sizes_.inputs;
    for (int64_t input = 0; input < sizes_.inputs; ++input) {
      if (std::isfinite(values[input])) continue;
      if (std::isnan(values[input])) {
        terms[0] = {0, values[input]};
        return 1;
      }
      terms[count++] = {input * sizes_.taps + tap, values[input]};
    }
  }
  return count;
}

float NonFiniteFallback::SumOfTerms(const Term* terms, int64_t count, int64_t channel) const {
  const int8_t* signs = signs_.data<int8_t>() + channel * sizes_.inputs * sizes_.taps;
  float sum = 0;
  for (int64_t i = 0; i < count && !std::isnan(sum); ++i) {
    sum += terms[i].value * static_cast<float>(signs[terms[i].weight]);
  }
  return sum;
}

absl::Status NonFiniteFallback::Run(const Filter& filter, const ConvShape& shape,
                                    const ConvOperands& operands, Parallel& parallel) const {
  const int64_t in_size = shape.in_pixels() * sizes_.in_channels();
  ASSIGN_OR_RETURN(const Buffer finite, Buffer::Allocate(in_size * sizeof(float)));
  std::transform(operands.in, operands.in + in_size, finite.data<float>(),
                 [](float value) { return std::isfinite(value) ? value / kHeadroom : 0; });
  filter.Run(shape, {.in = finite.data<float>(), .out = operands.out, .scratch = operands.scratch},
             parallel);

  const int64_t window = sizes_.inputs * sizes_.taps;
  ASSIGN_OR_RETURN(const Buffer terms, Buffer::Allocate(window * sizeof(Term)));
  const int64_t channels = sizes_.out_channels();
  WorkMeter meter(parallel);
  for (int64_t pixel = 0; pixel < shape.out_pixels(); ++pixel) {
    float* out = operands.out + pixel * channels;
    for (int64_t group = 0; group < sizes_.groups; ++group) {
      const int64_t count = FindTerms(shape, operands.in, pixel, group, terms.data<Term>());
      // The caller reports the interruption.
      if (meter.ShouldStop(window + (count + 1) * sizes_.outputs)) return absl::OkStatus();
      for (int64_t c = group * sizes_.outputs; c < (group + 1) * sizes_.outputs; ++c) {
        out[c] = count > 0 ? SumOfTerms(terms.data<Term>(), count, c) : out[c] * kHeadroom;
        if (operands.bias != nullptr) out[c] += operands.bias[c];
        if (operands.residual != nullptr) out[c] += operands.residual[pixel * channels + c];
      }
    }
    Activate(operands.activation, out, channels, out);
  }
  return absl::OkStatus();
}

}  // namespace onnxd::simd
