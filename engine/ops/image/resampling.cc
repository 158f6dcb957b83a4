#include "engine/ops/image/resampling.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "engine/kernels/common/scratch.h"
#include "engine/kernels/image/pool_resize.h"
#include "engine/ops/image/interpolation.h"

namespace onnxd {
namespace {

using Mode = ResampleMethod::Mode;
using Coordinates = ResampleMethod::Coordinates;
using Rounding = ResampleMethod::Rounding;
using simd::PixelWindow;
using Numbers = TypeList<float, double, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t,
                         int64_t, uint64_t, bool>;

// These types are interpolated by the float32 kernel. The others need more precision.
using FloatKernelTypes = TypeList<float, int8_t, uint8_t, int16_t, uint16_t>;

// Where output `o` lies in the input. Frameworks compute this in float, and ties depend on that.
float SourceOf(Coordinates coordinates, const ResampledAxis& axis, int64_t o) {
  const auto x = static_cast<float>(o);
  const auto last = static_cast<float>(axis.input - 1);
  const auto last_output = static_cast<float>(axis.output - 1);
  const float centred = (x + 0.5f) / axis.scale - 0.5f;
  switch (coordinates) {
    case Coordinates::kHalfPixel:
      return centred;
    case Coordinates::kHalfPixelSymmetric:
      return (last + 1) / 2 * (1 - static_cast<float>(axis.output) / axis.length) + centred;
    case Coordinates::kPytorchHalfPixel:
      return axis.output > 1 ? centred : 0;
    case Coordinates::kAlignCorners:
      return axis.output > 1 ? x * last / last_output : 0;
    case Coordinates::kAsymmetric:
      return x / axis.scale;
    case Coordinates::kTfHalfPixel:
      return (x + 0.5f) / axis.scale;
    case Coordinates::kCrop:
      if (axis.output == 1) return (axis.start + axis.end) / 2 * last;
      return axis.start * last + x * (axis.end - axis.start) * last / last_output;
  }
  return 0;
}

double Rounded(Rounding rounding, double x, float scale) {
  if (rounding == Rounding::kHalfDown) return std::ceil(x - 0.5);
  if (rounding == Rounding::kHalfUp) return std::floor(x + 0.5);
  const bool up = rounding == Rounding::kCeil || (rounding == Rounding::kLegacy && scale < 1);
  return up ? std::ceil(x) : std::floor(x);
}

double Weight(const ResampleMethod& method, double distance) {
  if (method.mode == Mode::kCubic) return CubicWeight(distance, method.cubic_a);
  return std::max(1 - std::abs(distance), 0.0);
}

// Antialiasing widens the filter by as much as the axis shrinks.
double Stretch(const ResampleMethod& method, const ResampledAxis& axis) {
  return method.antialias && axis.scale < 1 ? 1.0 / axis.scale : 1;
}

double Radius(const ResampleMethod& method, const ResampledAxis& axis) {
  return (method.mode == Mode::kCubic ? 2 : 1) * Stretch(method, axis);
}

int64_t MostTaps(const ResampleMethod& method, const ResampledAxis& axis) {
  if (method.mode == Mode::kNearest || axis.is_identity()) return 0;
  return static_cast<int64_t>(std::min<double>(2 * Radius(method, axis) + 2, axis.input));
}

// The window's offset is in pixels. The window of a point outside the region of interest is empty.
PixelWindow WindowOf(const ResampleMethod& method, const ResampledAxis& axis, int64_t o,
                     float* weights) {
  if (axis.is_identity()) return {o, 1};
  const double x = SourceOf(method.coordinates, axis, o);
  const int64_t last = axis.input - 1;
  if (method.coordinates == Coordinates::kCrop && !(x >= 0 && x <= static_cast<double>(last))) {
    return {};
  }
  const auto inside = [last](int64_t i) { return std::clamp<int64_t>(i, 0, last); };
  if (method.mode == Mode::kNearest) {
    return {inside(static_cast<int64_t>(Rounded(method.rounding, x, axis.scale))), 1};
  }
  const double radius = Radius(method, axis);
  const auto begin = static_cast<int64_t>(std::floor(x - radius)) + 1;
  const auto end = static_cast<int64_t>(std::ceil(x + radius));
  const int64_t first = inside(begin);
  const int64_t count = inside(end - 1) - first + 1;
  std::fill_n(weights, count, 0.0f);
  double total = 0;
  for (int64_t i = begin; i < end; ++i) {
    if (method.exclude_outside && i != inside(i)) continue;
    const double weight = Weight(method, (static_cast<double>(i) - x) / Stretch(method, axis));
    weights[inside(i) - first] += static_cast<float>(weight);
    total += weight;
  }
  return {first, count, total == 0 ? 1 : static_cast<float>(1 / total), weights};
}

// Axes at either end that do not change need no tables: they are treated as the batch and the
// channels.
struct Plan {
  Plan(const ResampleMethod& method, const ResampledAxes& all, DType dtype, std::byte* memory)
      : axes(all), layout(memory) {
    for (; axes.size() > 1 && axes.front().is_identity(); axes.erase(axes.begin())) {
      images *= axes.front().input;
    }
    for (; axes.size() > 1 && axes.back().is_identity(); axes.pop_back()) {
      channels *= axes.back().input;
    }
    if (axes.empty()) axes.emplace_back();
    int64_t in_size = images * channels;
    int64_t out_size = in_size;
    for (const ResampledAxis& axis : axes) {
      windows.push_back(layout.Take<PixelWindow>(axis.output));
      weights.push_back(layout.Take<float>(MultiplySizes(axis.output, MostTaps(method, axis))));
      in_size *= axis.input;
      out_size *= axis.output;
    }
    if (method.mode == Mode::kNearest || dtype == DType::kFloat32 ||
        !FloatKernelTypes::kSet.contains(dtype)) {
      return;
    }
    float_in = layout.Take<float>(in_size);
    float_out = layout.Take<float>(out_size);
  }

  int64_t images = 1;
  ResampledAxes axes;
  int64_t channels = 1;
  simd::ScratchLayout layout;
  absl::InlinedVector<PixelWindow*, 4> windows;
  absl::InlinedVector<float*, 4> weights;
  float* float_in = nullptr;
  float* float_out = nullptr;
};

// Where an output line starts in the input; nullopt if it lies outside the region of interest.
std::optional<int64_t> SourceOfLine(const simd::PoolResize& tables, int64_t line) {
  int64_t offset = 0;
  for (size_t i = tables.axes.size() - 1; i-- > 0;) {
    const std::span<const PixelWindow> windows = tables.axes[i].windows;
    const PixelWindow& window = windows[line % std::ssize(windows)];
    if (window.count == 0) return std::nullopt;
    offset += window.offset;
    line /= std::ssize(windows);
  }
  return offset + line * tables.image_stride;
}

void CopyNearest(const simd::PoolResize& tables, const Tensor& x, Tensor& y, Parallel& parallel) {
  const std::span<const PixelWindow> windows = tables.axes.back().windows;
  const int64_t width = ElementSize(x.dtype());
  const int64_t pixel_bytes = tables.channels * width;
  const int64_t line_size = std::ssize(windows) * tables.channels;
  parallel.ForRanges(
      y.size() / line_size, (1 << 14) / line_size, [&](int64_t begin, int64_t end, int) {
        for (int64_t line = begin; line < end; ++line) {
          const std::byte* from = x.data() + SourceOfLine(tables, line).value_or(0) * width;
          std::byte* to = y.mutable_data() + line * line_size * width;
          for (const PixelWindow& window : windows) {
            if (pixel_bytes == sizeof(float)) {
              std::memcpy(to, from + window.offset * width, sizeof(float));
            } else {
              CopyElements(x.dtype(), from + window.offset * width, tables.channels, to);
            }
            to += pixel_bytes;
          }
        }
      });
}

template <typename T>
T Saturated(double value) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    if (std::isnan(value)) return 0;
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
    value = std::nearbyint(std::max(value, static_cast<double>(Limits::lowest())));
  }
  return static_cast<T>(value);
}

// The weighted sum over the windows of the axes from `axis` on, for one channel.
template <typename T>
double WindowSum(const simd::PoolResize& tables, std::span<const PixelWindow* const> windows,
                 size_t axis, const T* from) {
  if (axis == windows.size()) return static_cast<double>(*from);
  const PixelWindow& window = *windows[axis];
  double sum = 0;
  double total_weight = 0;
  for (int64_t i = 0; i < window.count; ++i) {
    const double weight = window.weights != nullptr ? window.weights[i] : 1;
    sum += weight *
           WindowSum(tables, windows, axis + 1, from + window.offset + i * tables.axes[axis].step);
    total_weight += weight;
  }
  // Normalized again in float64, so that a constant image stays constant to the last digits.
  return total_weight == 0 ? sum : sum / total_weight;
}

template <typename T>
void InterpolateInFloat64(const simd::PoolResize& tables, const Tensor& x, Tensor& y,
                          Parallel& parallel) {
  constexpr int64_t kGrain = 256;
  parallel.ForRanges(y.size(), kGrain, [&](int64_t begin, int64_t end, int) {
    absl::InlinedVector<const PixelWindow*, 4> windows(tables.axes.size());
    for (int64_t at = begin; at < end; ++at) {
      if (at % kGrain == 0 && parallel.Interrupted()) return;
      int64_t rest = at / tables.channels;
      for (size_t i = windows.size(); i-- > 0; rest /= std::ssize(tables.axes[i].windows)) {
        windows[i] = &tables.axes[i].windows[rest % std::ssize(tables.axes[i].windows)];
      }
      const T* image = x.data<T>() + rest * tables.image_stride + at % tables.channels;
      y.mutable_data<T>()[at] = Saturated<T>(WindowSum(tables, windows, 0, image));
    }
  });
}

void Interpolate(const simd::PoolResize& tables, const Plan& plan, const Tensor& x, Tensor& y,
                 Parallel& parallel) {
  if (x.dtype() == DType::kFloat32)
    return PoolResizePixels(tables, x.data(), y.mutable_data(), parallel);
  if (!FloatKernelTypes::kSet.contains(x.dtype())) {
    return TypeList<double, int32_t, uint32_t, int64_t, uint64_t>::Visit(
        x.dtype(), [&]<typename T>() { InterpolateInFloat64<T>(tables, x, y, parallel); });
  }
  FloatKernelTypes::Visit(x.dtype(), [&]<typename T>() {
    std::copy_n(x.data<T>(), x.size(), plan.float_in);
    PoolResizePixels(tables, plan.float_in, plan.float_out, parallel);
    std::transform(plan.float_out, plan.float_out + y.size(), y.mutable_data<T>(), Saturated<T>);
  });
}

void Extrapolate(const simd::PoolResize& tables, float value, Tensor& y) {
  const int64_t width = ElementSize(y.dtype());
  std::byte filling[sizeof(double)];
  Numbers::Visit(y.dtype(), [&]<typename T>() {
    const T number = Saturated<T>(value);
    std::memcpy(filling, &number, sizeof(T));
  });
  std::byte* to = y.mutable_data();
  for (int64_t line = 0; to < y.mutable_data() + y.byte_size(); ++line) {
    const bool outside = !SourceOfLine(tables, line).has_value();
    for (const PixelWindow& window : tables.axes.back().windows) {
      for (int64_t c = 0; (outside || window.count == 0) && c < tables.channels; ++c) {
        std::memcpy(to + c * width, filling, width);
      }
      to += tables.channels * width;
    }
  }
}

}  // namespace

int64_t ResampleScratchBytes(const ResampleMethod& method, const ResampledAxes& axes, DType dtype) {
  return Plan(method, axes, dtype, nullptr).layout.bytes();
}

void Resample(const ResampleMethod& method, const ResampledAxes& axes, RunContext& run) {
  const Tensor& x = run.input_tensor(0);
  Tensor& y = run.output_tensor(0);
  const Plan plan(method, axes, x.dtype(), run.scratch());
  absl::InlinedVector<simd::PoolResizeAxis, 4> axis_tables(plan.axes.size());
  int64_t pitch = plan.channels;
  for (size_t i = axis_tables.size(); i-- > 0; pitch *= plan.axes[i].input) {
    const ResampledAxis& axis = plan.axes[i];
    const int64_t taps = MostTaps(method, axis);
    for (int64_t o = 0; o < axis.output; ++o) {
      plan.windows[i][o] = WindowOf(method, axis, o, plan.weights[i] + o * taps);
      plan.windows[i][o].offset *= pitch;
    }
    axis_tables[i] = {{plan.windows[i], static_cast<size_t>(axis.output)}, pitch};
  }
  const simd::PoolResize tables = {
      .images = plan.images, .image_stride = pitch, .axes = axis_tables, .channels = plan.channels};
  if (method.mode == Mode::kNearest) {
    CopyNearest(tables, x, y, run.parallel());
  } else {
    Interpolate(tables, plan, x, y, run.parallel());
  }
  if (method.coordinates == Coordinates::kCrop) Extrapolate(tables, method.extrapolation, y);
}

}  // namespace onnxd
