// Resize and Upsample: their attributes, and the sizes that their inputs ask for.
#include <algorithm>
#include <cmath>

#include "engine/graph/operator_registry.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/image/layout.h"
#include "engine/ops/image/resampling.h"

namespace onnxd {
namespace {

using Mode = ResampleMethod::Mode;
using Coordinates = ResampleMethod::Coordinates;
using Rounding = ResampleMethod::Rounding;

enum class AspectRatio : uint8_t { kStretch, kNotLarger, kNotSmaller };

// An input index that no version of the operator uses.
constexpr int kAbsent = 4;

struct ResizeOptions {
  ResampleMethod method;
  int roi = kAbsent;
  int scales = kAbsent;
  int sizes = kAbsent;
  // Before opset 9 the scales are attributes.
  Tensor fixed_scales;
  std::vector<int64_t> axes;
  AspectRatio aspect_ratio = AspectRatio::kStretch;
  // The layout of the image only. The other inputs always refer to the axes in the model file's
  // order.
  Layout layout = Layout::kChannelsFirst;
};

// Exporters write an empty tensor for an input that they mean to leave out.
bool IsGiven(const NodeInfo& node, int input) {
  return node.has_input(input) && node.input(input).size() != 0;
}

absl::Status CheckCount(const NodeInfo& node, int input, std::string_view name, int64_t count) {
  if (!SurelyDiffer(node.input(input).size(), count)) return absl::OkStatus();
  return Invalid("%s needs %d values, but has %d", name, count, node.input(input).size());
}

absl::Status ApplyScale(double given, ResampledAxis& axis) {
  axis.scale = static_cast<float>(given);
  if (!(axis.scale > 0) || std::isinf(axis.scale)) {
    return Invalid("scales must be positive and finite, but one is %g", given);
  }
  if (axis.scale == 1) return absl::OkStatus();
  axis.output = kUnknown;
  if (!IsKnown(axis.input)) return absl::OkStatus();
  axis.length = axis.scale * static_cast<float>(axis.input);
  axis.output = static_cast<int64_t>(std::min(axis.length, 2.0f * kMaxElements));
  return absl::OkStatus();
}

class Resize final : public ImageOperator {
 public:
  explicit Resize(ResizeOptions options) : options_(std::move(options)) {}

  absl::Status Infer(InferContext& ctx) const override {
    const DType dtype = ctx.input(0).dtype;
    if (options_.method.mode != Mode::kNearest && !IsFloat(dtype) && !IsInteger(dtype)) {
      return Unsupported("%v can be resized only in mode nearest; interpolation takes numbers",
                         dtype);
    }
    if (crops() && dtype == DType::kString) {
      return Unsupported("tf_crop_and_resize has no extrapolation value for strings");
    }
    ASSIGN_OR_RETURN(const ResampledAxes axes, AxesOf(ctx));
    Shape shape;
    for (const ResampledAxis& axis : axes) shape.push_back(axis.output);
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ResampledAxes axes = *AxesOf(ctx);
    if (!crops() && std::ranges::all_of(axes, &ResampledAxis::is_identity)) return Kernel::View();
    // The roi is read at run time. Any roi other than the full range makes an axis need
    // interpolation tables.
    ResampledAxes most = axes;
    const Shape resized = *ResizedAxes(ctx.input(0).rank());
    for (const int64_t axis : resized) most[axis].end = crops() ? 0 : 1;
    return Kernel([this, axes, resized](RunContext& run) {
             RETURN_IF_ERROR(CheckCopiesFit(run.input_tensor(0), run.output_tensor(0).size()));
             Resample(options_.method, crops() ? WithRegion(axes, resized, run) : axes, run);
             return run.CheckInterrupt();
           })
        .WithScratch(ResampleScratchBytes(options_.method, most, ctx.input(0).dtype));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int) const override {
    // Sizes that come from the image's own shape do not depend on the samples' content.
    for (int i = 1; i < ctx.num_inputs(); ++i) {
      if (ctx.batch_axis(i) != BatchContext::kNoBatchAxis) return std::nullopt;
    }
    const absl::StatusOr<ResampledAxes> axes = AxesOf(ctx);
    if (ctx.batch_axis(0) != 0 || crops() || !axes.ok()) return std::nullopt;
    const bool kept =
        axes->front().scale == 1 && SurelyEqual(ctx.input(0).dim(0), ctx.output(0).dim(0));
    return kept ? std::optional(0) : std::nullopt;
  }

  std::optional<int> ShapeOperand() const override {
    const bool plain = options_.sizes != kAbsent && options_.aspect_ratio == AspectRatio::kStretch;
    return plain ? std::optional(options_.sizes) : std::nullopt;
  }

  OperatorPtr InChannelsLast(const NodeInfo&) const override {
    if (options_.layout == Layout::kChannelsLast) return nullptr;
    ResizeOptions options = options_;
    options.layout = Layout::kChannelsLast;
    return std::make_shared<Resize>(std::move(options));
  }

  // If the second axis is resized, the image is most likely channels-last already.
  bool NeedsChannelsLast(const NodeInfo& node) const override {
    return options_.method.mode != ResampleMethod::Mode::kNearest &&
           HasVectorsOfChannels(node.input(0)) && node.output(0).rank() == node.input(0).rank() &&
           node.output(0).dim(1) == node.input(0).dim(1);
  }

 private:
  bool crops() const { return options_.method.coordinates == Coordinates::kCrop; }

  bool HasWholeSizes(const NodeInfo& node) const {
    return IsGiven(node, options_.sizes) && node.input(options_.sizes).Sizes().has_value();
  }

  // The image's axes that the scales, sizes and roi refer to, in their order.
  absl::StatusOr<Shape> ResizedAxes(int rank) const {
    ASSIGN_OR_RETURN(Shape axes,
                     options_.axes.empty() ? AllAxes(rank) : ResolveAxes(options_.axes, rank));
    if (options_.layout == Layout::kChannelsLast) {
      for (int64_t& axis : axes) axis = ToChannelsFirst(rank)[axis];
    }
    return axes;
  }

  absl::StatusOr<ResampledAxes> AxesOf(const NodeInfo& node) const {
    ResampledAxes axes;
    for (const int64_t size : node.input(0).shape) {
      axes.push_back({.input = size, .output = size, .length = static_cast<float>(size)});
    }
    ASSIGN_OR_RETURN(const Shape resized, ResizedAxes(node.input(0).rank()));
    const int64_t count = std::ssize(resized);
    if (crops()) {
      if (!node.has_input(options_.roi)) return Invalid("tf_crop_and_resize needs the input roi");
      RETURN_IF_ERROR(CheckCount(node, options_.roi, "roi", 2 * count));
    }

    const bool by_scales = options_.fixed_scales || IsGiven(node, options_.scales);
    const bool by_sizes = IsGiven(node, options_.sizes);
    if (!by_scales && !by_sizes) {
      return Invalid("either scales or sizes must hold values, but both are absent or empty");
    }
    if (by_scales && by_sizes && IsKnown(node.input(options_.scales).size()) &&
        IsKnown(node.input(options_.sizes).size())) {
      return Invalid("only one of scales and sizes may hold values, but both do");
    }
    const Tensor* scales =
        options_.fixed_scales ? &options_.fixed_scales : node.constant(options_.scales);
    if (by_scales && scales != nullptr) {
      if (scales->size() != count) {
        return Invalid("scales needs %d values, but has %d", count, scales->size());
      }
      for (int64_t i = 0; i < count; ++i) {
        RETURN_IF_ERROR(ApplyScale(scales->DoubleAt(i), axes[resized[i]]));
      }
      return axes;
    }

    for (const int64_t axis : resized) axes[axis].output = kUnknown;
    RETURN_IF_ERROR(by_sizes ? CheckCount(node, options_.sizes, "sizes", count)
                             : CheckCount(node, options_.scales, "scales", count));
    if (HasWholeSizes(node)) {
      RETURN_IF_ERROR(ApplySizes(*node.input(options_.sizes).Sizes(), resized, axes));
    }
    return axes;
  }

  absl::Status ApplySizes(const ValueInfo::Elements& sizes, const Shape& resized,
                          ResampledAxes& axes) const {
    std::optional<double> common;
    bool all_known = true;
    for (size_t i = 0; i < resized.size(); ++i) {
      ResampledAxis& axis = axes[resized[i]];
      axis.output = sizes[i].value;
      if (sizes[i].known && (axis.output < 0 || (axis.input == 0 && axis.output > 0))) {
        return Invalid("an axis of size %d cannot be resized to %d", axis.input, axis.output);
      }
      all_known = all_known && IsKnown(axis.input) && IsKnown(axis.output);
      if (axis.input <= 0 || !IsKnown(axis.output)) continue;
      axis.length = static_cast<float>(axis.output);
      axis.scale = axis.length / static_cast<float>(axis.input);
      const double scale = static_cast<double>(axis.output) / static_cast<double>(axis.input);
      if (!common || (options_.aspect_ratio == AspectRatio::kNotLarger) == (scale < *common)) {
        common = scale;
      }
    }
    if (options_.aspect_ratio == AspectRatio::kStretch) return absl::OkStatus();
    for (const int64_t index : resized) {
      ResampledAxis& axis = axes[index];
      const double length = std::min(common.value_or(1) * axis.input, 2.0 * kMaxElements);
      axis.scale = static_cast<float>(common.value_or(1));
      axis.length = static_cast<float>(length);
      axis.output = all_known ? std::llround(length) : kUnknown;
    }
    return absl::OkStatus();
  }

  ResampledAxes WithRegion(ResampledAxes axes, const Shape& resized, const RunContext& run) const {
    const Tensor& roi = run.input_tensor(options_.roi);
    for (int64_t i = 0; i < std::ssize(resized); ++i) {
      axes[resized[i]].start = static_cast<float>(roi.DoubleAt(i));
      axes[resized[i]].end = static_cast<float>(roi.DoubleAt(i + std::ssize(resized)));
    }
    return axes;
  }

  ResizeOptions options_;
};

Mode ReadMode(NodeReader& node) {
  return node.Choice<Mode>("mode", {{"nearest", Mode::kNearest},
                                    {"linear", Mode::kLinear},
                                    {"bilinear", Mode::kLinear},
                                    {"cubic", Mode::kCubic}});
}

// Also handles opset 10's Resize.
OperatorOr MakeUpsample(NodeReader& node) {
  ResizeOptions options = {.method = {.mode = ReadMode(node)}};
  if (options.method.mode == Mode::kCubic) return Invalid("mode cubic needs Resize of opset 11 on");
  if (node.version() >= 9) {
    options.scales = 1;
  } else {
    const std::vector<float> scales =
        node.version() == 1
            ? std::vector{1.0f, 1.0f, node.Float("height_scale"), node.Float("width_scale")}
            : node.Floats("scales");
    ASSIGN_OR_RETURN(options.fixed_scales, Tensor::Vector<float>(scales));
  }
  return std::make_shared<Resize>(std::move(options));
}

OperatorOr MakeResize(NodeReader& node) {
  const ResampleMethod method = {
      .mode = ReadMode(node),
      .coordinates =
          node.Choice<Coordinates>("coordinate_transformation_mode",
                                   {{"half_pixel", Coordinates::kHalfPixel},
                                    {"half_pixel_symmetric", Coordinates::kHalfPixelSymmetric},
                                    {"pytorch_half_pixel", Coordinates::kPytorchHalfPixel},
                                    {"align_corners", Coordinates::kAlignCorners},
                                    {"asymmetric", Coordinates::kAsymmetric},
                                    {"tf_half_pixel_for_nn", Coordinates::kTfHalfPixel},
                                    {"tf_crop_and_resize", Coordinates::kCrop}}),
      .rounding =
          node.Choice<Rounding>("nearest_mode", {{"round_prefer_floor", Rounding::kHalfDown},
                                                 {"round_prefer_ceil", Rounding::kHalfUp},
                                                 {"floor", Rounding::kFloor},
                                                 {"ceil", Rounding::kCeil}}),
      .cubic_a = node.Float("cubic_coeff_a"),
      .exclude_outside = node.Bool("exclude_outside"),
      .antialias = node.Bool("antialias", false),
      .extrapolation = node.Float("extrapolation_value"),
  };
  return std::make_shared<Resize>(
      ResizeOptions{.method = method,
                    .roi = 1,
                    .scales = 2,
                    .sizes = 3,
                    .axes = node.Ints("axes"),
                    .aspect_ratio = node.Choice<AspectRatio>(
                        "keep_aspect_ratio_policy", {{"stretch", AspectRatio::kStretch},
                                                     {"not_larger", AspectRatio::kNotLarger},
                                                     {"not_smaller", AspectRatio::kNotSmaller}})});
}

}  // namespace

void RegisterResizeOps(OperatorRegistry& ops) {
  using enum DType;
  constexpr DTypeSet kTypes = {kFloat32, kFloat64, kInt8,  kUint8,  kInt16, kUint16,
                               kInt32,   kUint32,  kInt64, kUint64, kBool,  kString};
  constexpr std::string_view kNote =
      "bool and strings take only mode nearest. Coordinates and weights are float32.";
  ops.Add({.name = "Upsample",
           .versions = {1, 7, 9, 10},
           .types = kTypes,
           .make = MakeUpsample,
           .note = kNote});
  ops.Add(
      {.name = "Resize", .versions = {10}, .types = kTypes, .make = MakeUpsample, .note = kNote});
  ops.Add({.name = "Resize",
           .versions = {11, 13, 18, 19},
           .types = kTypes,
           .make = MakeResize,
           .note = kNote});
}

}  // namespace onnxd
