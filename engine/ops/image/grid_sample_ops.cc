// GridSample, and AffineGrid, which makes its grids.
#include <algorithm>
#include <cmath>

#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/image/interpolation.h"
#include "engine/ops/image/layout.h"

namespace onnxd {
namespace {

// Reflects `at` into [low, high], for reflection padding.
double Reflected(double at, double low, double high) {
  const double range = high - low;
  if (range <= 0) return low;
  return high - std::abs(std::fmod(std::abs(at - low), 2 * range) - range);
}

class GridSample final : public Operator {
 public:
  enum class Mode : uint8_t { kLinear, kNearest, kCubic };
  enum class Padding : uint8_t { kZeros, kBorder, kReflection };

  GridSample(Mode mode, Padding padding, bool align_corners)
      : mode_(mode), padding_(padding), align_corners_(align_corners) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    const ValueInfo& grid = ctx.input(1);
    RETURN_IF_ERROR(CheckInputType(
        ctx, 1, "the grid", {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}));
    RETURN_IF_ERROR(CheckIsImage(x));
    const int axes = x.rank() - 2;
    RETURN_IF_ERROR(Stencil::CheckAxes(axes));
    if (grid.rank() != x.rank() || SurelyDiffer(grid.dim(0), x.dim(0)) ||
        SurelyDiffer(grid.dim(-1), axes)) {
      return Invalid("the grid needs the input's rank and batch, and a last size of %d, but is %s",
                     axes, ShapeString(grid.shape));
    }
    ImageShape y = ImageShape::Of(grid.shape, Layout::kChannelsLast);
    y.channels = x.dim(1);
    ctx.set_output_shape(0, y.In(Layout::kChannelsFirst));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ImageShape x = ImageShape::Of(ctx.input(0).shape, Layout::kChannelsFirst);
    const int64_t points = ctx.output(0).size() / x.batch / x.channels;
    const int64_t max_taps = x.channels << (2 * x.spatial.size());
    return [this, x, points, max_taps](RunContext& run) {
      run.parallel().ForRanges(x.batch * points, 256, [&](int64_t begin, int64_t end, int) {
        WorkMeter meter(run.parallel());
        for (int64_t point = begin; point < end && !meter.ShouldStop(max_taps); ++point) {
          Sample(x, points, point, run);
        }
      });
      return run.CheckInterrupt();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int) const override {
    return ctx.batch_axis(0) == 0 && ctx.batch_axis(1) == 0 ? std::optional(0) : std::nullopt;
  }

 private:
  void Sample(const ImageShape& x, int64_t points, int64_t point, RunContext& run) const {
    const Tensor& grid = run.input_tensor(1);
    // A point's coordinates start with the innermost axis.
    int64_t at = (point + 1) * std::ssize(x.spatial);
    Stencil stencil;
    for (const int64_t size : x.spatial) {
      --at;
      const bool is_float = grid.dtype() == DType::kFloat32;
      stencil.Spread(TapsAt(is_float ? grid.data<float>()[at] : grid.DoubleAt(at), size), size);
    }
    const int64_t pixels = ElementCount(x.spatial);
    const int64_t first = point / points * x.channels;
    const float* in = run.input<float>(0) + first * pixels;
    float* out = run.output<float>(0) + first * points + point % points;
    for (int64_t c = 0; c < x.channels; ++c) out[c * points] = stencil.Read(in + c * pixels);
  }

  // `coordinate` runs from -1 to 1 across the image.
  Stencil::Taps TapsAt(float coordinate, int64_t size) const {
    if (size == 0) return {};
    const auto length = static_cast<float>(size);
    const float at = Stencil::Bounded(align_corners_ ? (coordinate + 1) / 2 * (length - 1)
                                                     : ((coordinate + 1) * length - 1) / 2);
    Stencil::Taps taps;
    if (mode_ == Mode::kNearest) taps = {{std::llrint(at), 1}};
    if (mode_ == Mode::kLinear) taps = Stencil::Linear(at);
    for (int i = -1; mode_ == Mode::kCubic && i <= 2; ++i) {
      const double index = std::floor(static_cast<double>(at)) + i;
      taps.push_back({std::llround(index), static_cast<float>(CubicWeight(index - at, -0.75))});
    }
    const double margin = align_corners_ ? 0 : 0.5;
    for (Stencil::Tap& tap : taps) {
      if (padding_ == Padding::kBorder) tap.index = std::clamp<int64_t>(tap.index, 0, size - 1);
      if (padding_ == Padding::kReflection && (tap.index < 0 || tap.index >= size)) {
        tap.index = std::llround(Reflected(tap.index, -margin, size - 1 + margin));
      }
    }
    return taps;
  }

  Mode mode_;
  Padding padding_;
  bool align_corners_;
};

OperatorOr MakeGridSample(NodeReader& node) {
  using Mode = GridSample::Mode;
  using Padding = GridSample::Padding;
  const auto mode = node.Choice<Mode>("mode", {{"linear", Mode::kLinear},
                                               {"bilinear", Mode::kLinear},
                                               {"nearest", Mode::kNearest},
                                               {"cubic", Mode::kCubic},
                                               {"bicubic", Mode::kCubic}});
  const auto padding = node.Choice<Padding>("padding_mode", {{"zeros", Padding::kZeros},
                                                             {"border", Padding::kBorder},
                                                             {"reflection", Padding::kReflection}});
  return std::make_shared<GridSample>(mode, padding, node.Bool("align_corners", false));
}

class AffineGrid final : public Operator {
 public:
  using Types = TypeList<float, double>;

  explicit AffineGrid(bool align_corners) : align_corners_(align_corners) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& theta = ctx.input(0);
    const int64_t count = ctx.input(1).size();
    if (!IsKnown(count)) return absl::OkStatus();
    if (count != 4 && count != 5) return Invalid("size needs 4 or 5 values, but has %d", count);
    const int64_t axes = count - 2;
    Shape size(count, kUnknown);
    const std::optional<ValueInfo::Elements> given = ctx.input(1).Sizes();
    for (int64_t i = 0; given && i < count; ++i) {
      size[i] = (*given)[i].value;
      if ((*given)[i].known && size[i] < 0)
        return Invalid("size holds %d, which is negative", size[i]);
    }
    RETURN_IF_ERROR(CheckShape("theta", theta.shape, Shape{size[0], axes, axes + 1}));
    const ImageShape grid = {theta.dim(0), axes, Shape(size.begin() + 2, size.end())};
    ctx.set_output_shape(0, grid.In(Layout::kChannelsLast));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ImageShape grid = ImageShape::Of(ctx.output(0).shape, Layout::kChannelsLast);
    return Types::Visit(ctx.input(0).dtype, [&]<typename T>() -> Kernel {
      return [this, grid](RunContext& run) {
        Fill(grid, run.input<T>(0), run.output<T>(0));
        return absl::OkStatus();
      };
    });
  }

 private:
  double Coordinate(int64_t index, int64_t size) const {
    if (!align_corners_) return (2.0 * index + 1) / size - 1;
    return size > 1 ? 2.0 * index / (size - 1) - 1 : -1;
  }

  template <typename T>
  void Fill(const ImageShape& grid, const T* theta, T* out) const {
    const int64_t axes = grid.channels;
    for (int64_t point = 0; point < grid.batch * ElementCount(grid.spatial); ++point) {
      double place[4] = {1, 1, 1, 1};
      int64_t rest = point;
      for (int64_t i = 0; i < axes; ++i) {
        const int64_t size = grid.spatial[axes - 1 - i];
        place[i] = Coordinate(rest % size, size);
        rest /= size;
      }
      for (int64_t i = 0; i < axes; ++i) {
        const T* row = theta + (rest * axes + i) * (axes + 1);
        *out++ = static_cast<T>(std::inner_product(row, row + axes + 1, place, 0.0));
      }
    }
  }

  bool align_corners_;
};

}  // namespace

void RegisterGridSampleOps(OperatorRegistry& ops) {
  ops.Add({.name = "GridSample",
           .versions = {16, 20, 22},
           .types = {DType::kFloat32},
           .make = MakeGridSample});
  ops.Add({.name = "GridSample",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kFloat32},
           .min_inputs = 2,
           .max_inputs = 2,
           .make = MakeGridSample});
  ops.Add({.name = "AffineGrid",
           .versions = {20},
           .types = AffineGrid::Types::kSet,
           .make = [](NodeReader& node) {
             return std::make_shared<AffineGrid>(node.Bool("align_corners"));
           }});
}

}  // namespace onnxd
