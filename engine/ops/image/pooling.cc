#include "engine/ops/image/pooling.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/image/pool_resize.h"

namespace onnxd {
namespace {

using simd::WindowAxes;
using simd::WindowAxis;

// In NCHW layout, each channel is pooled as an image of its own.
struct Geometry {
  int64_t images;
  int64_t channels;
  WindowAxes axes;
};

struct Scratch {
  Scratch(const PoolOperator::Options& options, const Geometry& geometry, std::byte* memory)
      : layout(memory) {
    for (const WindowAxis& axis : geometry.axes) {
      windows.push_back(layout.Take<simd::PixelWindow>(axis.output));
    }
    if (options.kind != PoolOperator::Kind::kLp) return;
    powers = layout.Take<float>(geometry.images * geometry.channels *
                                Product(geometry.axes, &WindowAxis::input));
  }

  simd::ScratchLayout layout;
  absl::InlinedVector<simd::PixelWindow*, 3> windows;
  float* powers = nullptr;
};

// How many taps of output `o` an average counts along one axis; at least 1.
int64_t AverageDivisor(const PoolOperator::Options& options, const WindowAxis& axis, int64_t o) {
  const WindowAxis::Taps taps = options.count_include_pad
                                    ? axis.TapsWithin(o, -axis.pad_begin, axis.input + axis.pad_end)
                                    : axis.TapsInside(o);
  return std::max<int64_t>(taps.count, 1);
}

// The other axes of an empty image can be of any length, and must not be walked.
simd::PoolResizeAxis Windows(const PoolOperator::Options& options, const WindowAxis& axis,
                             int64_t pitch, bool image_is_empty, simd::PixelWindow* windows) {
  for (int64_t o = 0; o < axis.output; ++o) {
    const WindowAxis::Taps taps = axis.TapsInside(o);
    windows[o] = {};
    if (taps.count > 0 && !image_is_empty) {
      windows[o] = {(axis.start(o) + taps.first * axis.dilation) * pitch, taps.count};
    }
    if (options.kind != PoolOperator::Kind::kAverage) continue;
    windows[o].scale = 1.0f / static_cast<float>(AverageDivisor(options, axis, o));
  }
  return {{windows, static_cast<size_t>(axis.output)}, std::min(axis.dilation, axis.input) * pitch};
}

void Power(const float* in, int64_t count, float exponent, float* out) {
  std::transform(in, in + count, out, [exponent](float x) {
    return exponent == 2 ? x * x : std::pow(std::abs(x), exponent);
  });
}

absl::Status Pool(const PoolOperator::Options& options, const Geometry& geometry, RunContext& run) {
  const Tensor& x = run.input_tensor(0);
  Tensor& y = run.output_tensor(0);
  const Scratch scratch(options, geometry, run.scratch());
  absl::InlinedVector<simd::PoolResizeAxis, 3> axes(geometry.axes.size());
  int64_t pitch = geometry.channels;
  for (size_t i = axes.size(); i-- > 0; pitch *= geometry.axes[i].input) {
    axes[i] = Windows(options, geometry.axes[i], pitch, x.size() == 0, scratch.windows[i]);
  }
  const bool is_max = options.kind == PoolOperator::Kind::kMax;
  const simd::PoolResize pool = {
      is_max ? simd::PoolResize::Kind::kMax : simd::PoolResize::Kind::kSum,
      x.dtype(),
      geometry.images,
      pitch,
      axes,
      geometry.channels};
  if (options.kind == PoolOperator::Kind::kLp) {
    Power(x.data<float>(), x.size(), options.p, scratch.powers);
    simd::PoolResizePixels(pool, scratch.powers, y.mutable_data(), run.parallel());
    Power(y.data<float>(), y.size(), 1 / options.p, y.mutable_data<float>());
  } else {
    simd::PoolResizePixels(pool, x.data(), y.mutable_data(), run.parallel());
  }
  return run.CheckInterrupt();
}

// Calls `visit` with the offset, in its image, of each pixel under one window.
template <typename Visit>
void ForEachTap(const WindowAxes& axes, int64_t window, Visit visit) {
  absl::InlinedVector<WindowAxis::Taps, 3> taps(axes.size());
  Shape starts(axes.size());
  int64_t count = 1;
  for (size_t i = axes.size(); i-- > 0; window /= axes[i].output) {
    taps[i] = axes[i].TapsInside(window % axes[i].output);
    starts[i] = axes[i].start(window % axes[i].output) + taps[i].first * axes[i].dilation;
    count *= taps[i].count;
  }
  for (int64_t tap = 0; tap < count; ++tap) {
    int64_t at = 0;
    int64_t pitch = 1;
    int64_t rest = tap;
    for (size_t i = axes.size(); i-- > 0; rest /= taps[i].count, pitch *= axes[i].input) {
      at += (starts[i] + rest % taps[i].count * axes[i].dilation) * pitch;
    }
    visit(at);
  }
}

// Calls `pool` with each output's index, the offset of its image, and its window in that image.
absl::Status ForEachWindow(const Geometry& geometry, RunContext& run,
                           absl::FunctionRef<void(int64_t, int64_t, int64_t)> pool) {
  const int64_t pixels = Product(geometry.axes, &WindowAxis::input);
  const int64_t windows = Product(geometry.axes, &WindowAxis::output);
  int64_t most_taps = 1;
  for (const WindowAxis& axis : geometry.axes) most_taps *= std::min(axis.kernel, axis.input);
  run.parallel().ForRanges(geometry.images * windows, 256, [&](int64_t begin, int64_t end, int) {
    WorkMeter meter(run.parallel());
    for (int64_t i = begin; i < end && !meter.ShouldStop(most_taps + 1); ++i) {
      pool(i, i / windows * pixels, i % windows);
    }
  });
  return run.CheckInterrupt();
}

int64_t ToColumnMajor(int64_t index, const WindowAxes& axes) {
  int64_t result = 0;
  for (size_t i = axes.size(); i-- > 0; index /= axes[i].input) {
    result = result * axes[i].input + index % axes[i].input;
  }
  return result;
}

template <typename T>
absl::Status MaxPoolWithIndices(const Geometry& geometry, bool column_major, RunContext& run) {
  T* values = run.output<T>(0);
  auto* indices = run.output<int64_t>(1);
  return ForEachWindow(geometry, run, [&](int64_t i, int64_t first, int64_t window) {
    const T* image = run.input<T>(0) + first;
    // The first of the largest values, or -1 for a window that lies wholly in the padding.
    int64_t best = -1;
    ForEachTap(geometry.axes, window, [&](int64_t at) {
      if (best < 0 || image[at] > image[best]) best = at;
    });
    values[i] = best < 0 ? std::numeric_limits<T>::lowest() : image[best];
    if (indices == nullptr) return;
    indices[i] = best < 0 ? -1 : first + (column_major ? ToColumnMajor(best, geometry.axes) : best);
  });
}

// AveragePool and LpPool.
absl::Status SumPoolFloat64(const PoolOperator::Options& options, const Geometry& geometry,
                            RunContext& run) {
  const bool is_lp = options.kind == PoolOperator::Kind::kLp;
  return ForEachWindow(geometry, run, [&](int64_t i, int64_t first, int64_t window) {
    const double* image = run.input<double>(0) + first;
    double sum = 0;
    ForEachTap(geometry.axes, window, [&](int64_t at) {
      sum += is_lp ? std::pow(std::abs(image[at]), options.p) : image[at];
    });
    for (size_t axis = geometry.axes.size(); !is_lp && axis-- > 0;) {
      const WindowAxis& sizes = geometry.axes[axis];
      sum /= static_cast<double>(AverageDivisor(options, sizes, window % sizes.output));
      window /= sizes.output;
    }
    run.output<double>(0)[i] = is_lp ? std::pow(sum, 1.0 / options.p) : sum;
  });
}

bool NeedsScalarLoop(const NodeInfo& node) {
  return node.has_output(1) || node.input(0).dtype == DType::kFloat64;
}

}  // namespace

DType PoolOperator::OutputType(const NodeInfo& node, int output) const {
  return output == 1 ? DType::kInt64 : node.input(0).dtype;
}

absl::StatusOr<WindowAxes> PoolOperator::Slide(Dims spatial) const {
  if (!options_.global) return options_.window.Slide(spatial, options_.window.kernel_shape);
  WindowAxes axes;
  for (const int64_t size : spatial) {
    if (size == 0) return Invalid("the image %s has nothing to pool", ShapeString(spatial));
    axes.push_back({.input = size, .kernel = size});
  }
  return axes;
}

absl::Status PoolOperator::Infer(InferContext& ctx) const {
  RETURN_IF_ERROR(CheckIsImage(ctx.input(0)));
  ImageShape image = ImageShape::Of(ctx.input(0).shape, options_.layout);
  ASSIGN_OR_RETURN(const WindowAxes axes, Slide(image.spatial));
  image.spatial = OutputSizes(axes);
  ctx.set_output_shape(0, image.In(options_.layout));
  ctx.set_output_shape(1, image.In(options_.layout));
  return absl::OkStatus();
}

Kernel PoolOperator::Prepare(const PrepareContext& ctx) const {
  const ImageShape image = ImageShape::Of(ctx.input(0).shape, options_.layout);
  Geometry geometry = {image.batch, image.channels, *Slide(image.spatial)};
  if (options_.layout == Layout::kChannelsFirst) {
    geometry.images *= std::exchange(geometry.channels, 1);
  }
  if (NeedsScalarLoop(ctx) && options_.kind != Kind::kMax) {
    return [this, geometry](RunContext& run) { return SumPoolFloat64(options_, geometry, run); };
  }
  if (NeedsScalarLoop(ctx)) {
    const auto pool = TypeList<float, double, int8_t, uint8_t>::Visit(
        ctx.input(0).dtype, []<typename T>() { return &MaxPoolWithIndices<T>; });
    return [this, pool, geometry](RunContext& run) {
      return pool(geometry, options_.column_major_indices, run);
    };
  }
  return Kernel([this, geometry](RunContext& run) { return Pool(options_, geometry, run); })
      .WithScratch(Scratch(options_, geometry, nullptr).layout.bytes());
}

std::optional<int> PoolOperator::BatchAxis(const BatchContext& ctx, int output) const {
  // The Indices output holds offsets from the start of the whole batch, so it has no batch axis.
  return output == 0 ? BatchAxisOfImages(ctx) : std::nullopt;
}

double PoolOperator::Flops(const NodeInfo& node) const {
  if (options_.global) return static_cast<double>(node.input(0).size());
  return static_cast<double>(node.output(0).size()) * ElementCount(options_.window.kernel_shape);
}

OperatorPtr PoolOperator::InChannelsLast(const NodeInfo& node) const {
  if (options_.layout == Layout::kChannelsLast || NeedsScalarLoop(node)) return nullptr;
  Options options = options_;
  options.layout = Layout::kChannelsLast;
  return std::make_shared<PoolOperator>(std::move(options));
}

}  // namespace onnxd
