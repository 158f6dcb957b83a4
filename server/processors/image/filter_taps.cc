// A weight that rounds the other way can change a pixel. So the formulas here keep the order of
// operations and the precision that Pillow's have.
#include "server/processors/image/filter_taps.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/base/status.h"
#include "engine/kernels/image/blend_rows.h"

namespace onnxd {
namespace {

constexpr int32_t kUnitWeight = 1 << simd::kBlendWeightBits;

double Square(double x) { return x * x; }

double Sinc(double x) {
  const double angle = x * std::numbers::pi;
  return x == 0 ? 1 : std::sin(angle) / angle;
}

// The filter is zero beyond this distance from its center.
double Radius(ResampleFilter filter) {
  switch (filter) {
    using enum ResampleFilter;
    case kNearest:
    case kBox:
      return 0.5;
    case kBilinear:
    case kHamming:
      return 1;
    case kBicubic:
      return 2;
    case kMagicKernelSharp2013:
      return 2.5;
    case kLanczos:
      return 3;
    case kMagicKernelSharp2021:
      return 4.5;
  }
  return 0;
}

double Evaluate(ResampleFilter filter, double offset) {
  const double radius = Radius(filter);
  const double x = std::abs(offset);
  // The box includes its right edge, and Lanczos its left one.
  if (x > radius) return 0;
  switch (filter) {
    using enum ResampleFilter;
    case kNearest:
    case kBox:
      return offset > -radius ? 1 : 0;
    case kBilinear:
      return 1 - x;
    case kHamming:
      if (x == 0 || x == radius) return 1 - x;
      return Sinc(x) * (0.54F + 0.46F * std::cos(x * std::numbers::pi));
    case kBicubic:  // Keys' kernel with a = -0.5.
      return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
    case kLanczos:
      return offset < radius ? Sinc(x) * Sinc(x / 3) : 0;
    case kMagicKernelSharp2013:
      if (x < 0.5) return 17.0 / 16 - 1.75 * Square(x);
      return x < 1.5 ? (1 - x) * (1.75 - x) : -0.125 * Square(x - 2.5);
    case kMagicKernelSharp2021:
      if (x < 0.5) return 577.0 / 576 - 239.0 / 144 * Square(x);
      if (x < 1.5) return 35.0 / 36 * (x - 1) * (x - 239.0 / 140);
      if (x < 2.5) return 1.0 / 6 * (x - 2) * (65.0 / 24 - x);
      return x < 3.5 ? 1.0 / 36 * (x - 3) * (x - 3.75) : -1.0 / 288 * Square(x - 4.5);
  }
  return 0;
}

// Pillow's rounding, which adds a half and truncates. std::lround differs just below a half.
int64_t AddHalfAndTruncate(double value) {
  return static_cast<int64_t>(value + std::copysign(0.5, value));
}

double Scale(AxisResize axis) {
  return static_cast<double>(axis.from) / static_cast<double>(axis.to);
}

}  // namespace

absl::StatusOr<FilterTaps> FilterTaps::Make(ResampleFilter filter, AxisResize axis, bool mirrored,
                                            const RunControl& control) {
  FilterTaps taps;
  taps.outputs_ = axis.end - axis.begin;
  // An axis that keeps its size is copied, even if the filter would sharpen it.
  RETURN_IF_ERROR(filter == ResampleFilter::kNearest || axis.from == axis.to
                      ? taps.PickNearest(axis)
                      : taps.Weigh(filter, axis, control));
  for (int64_t output = 0; output < taps.outputs_; ++output) {
    Run& run = taps.run(output);
    if (mirrored) {
      run.first = axis.from - run.first - run.count;
      std::ranges::reverse(taps.mutable_weights(output));
    }
    taps.source_begin_ = std::min<int64_t>(taps.source_begin_, run.first);
    taps.source_end_ = std::max<int64_t>(taps.source_end_, run.first + run.count);
  }
  return taps;
}

absl::Status FilterTaps::Allocate(int64_t max_count) {
  max_count_ = max_count;
  ASSIGN_OR_RETURN(runs_, Buffer::Allocate(outputs_ * sizeof(Run)));
  ASSIGN_OR_RETURN(weights_, Buffer::Allocate(outputs_ * max_count * sizeof(int32_t)));
  return absl::OkStatus();
}

absl::Status FilterTaps::PickNearest(AxisResize axis) {
  RETURN_IF_ERROR(Allocate(1));
  // Pillow adds the steps up, and the sum's rounding decides ties.
  const double step = Scale(axis);
  double position = step / 2;
  for (int64_t i = 0; i < axis.end; ++i) {
    if (i >= axis.begin) {
      const int64_t nearest = std::min(static_cast<int64_t>(position), axis.from - 1);
      run(i - axis.begin) = {static_cast<int32_t>(nearest), 1};
      mutable_weights(i - axis.begin)[0] = kUnitWeight;
    }
    position += step;
  }
  return absl::OkStatus();
}

absl::Status FilterTaps::Weigh(ResampleFilter filter, AxisResize axis, const RunControl& control) {
  // When shrinking, the filter is stretched by the scale, which antialiases.
  const double scale = Scale(axis);
  const double stretch = std::max(scale, 1.0);
  const double per_pixel = 1 / stretch;
  const double radius = Radius(filter) * stretch;
  RETURN_IF_ERROR(Allocate(std::min(2 * static_cast<int64_t>(std::ceil(radius)) + 1, axis.from)));
  ASSIGN_OR_RETURN(const Buffer scratch, Buffer::Allocate(max_count_ * sizeof(double)));
  auto* const values = scratch.data<double>();

  for (int64_t output = 0; output < outputs_; ++output) {
    const double center = (static_cast<double>(axis.begin + output) + 0.5) * scale;
    const int64_t first = std::max<int64_t>(AddHalfAndTruncate(center - radius), 0);
    const int64_t count = std::min(AddHalfAndTruncate(center + radius), axis.from) - first;
    run(output) = {static_cast<int32_t>(first), static_cast<int32_t>(count)};
    double total = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (i % (1 << 16) == 0) RETURN_IF_ERROR(control.Check());
      values[i] = Evaluate(filter, (static_cast<double>(first + i) - center + 0.5) * per_pixel);
      total += values[i];
    }
    if (total == 0) total = 1;
    const std::span<int32_t> weights = mutable_weights(output);
    for (int64_t i = 0; i < count; ++i)
      weights[i] = AddHalfAndTruncate(values[i] / total * kUnitWeight);
  }
  return absl::OkStatus();
}

}  // namespace onnxd
