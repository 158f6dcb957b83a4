// The retired Crop, and com.microsoft's CropAndResize, which comes from TensorFlow.
#include <cmath>

#include "absl/strings/str_join.h"
#include "engine/base/memory.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;

// Crops `border` off an image, or keeps `scale` pixels from the top left border on.
class Crop final : public Operator {
 public:
  explicit Crop(NodeReader& node) : border_(node.Ints("border")), size_(node.Ints("scale")) {
    const auto check = [&](std::string_view name, Dims values, std::string_view meaning,
                           size_t count) {
      const auto is_size = [](int64_t value) { return value >= 0 && value <= kMaxElements; };
      if (values.size() == count && std::ranges::all_of(values, is_size)) return;
      node.Refuse(Invalid("%s must be %s, none of them negative, but is [%s]", name, meaning,
                          absl::StrJoin(values, ",")));
    };
    check("border", border_, "[left,top,right,bottom]", 4);
    if (!size_.empty()) check("scale", size_, "[height,width]", 2);
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 4, 4));
    Shape shape = ctx.input(0).shape;
    for (const int i : {0, 1}) {
      const int64_t size = shape[2 + i];
      const int64_t needed = border_[1 - i] + (size_.empty() ? border_[3 - i] : size_[i]);
      if (IsKnown(size) && size < needed) {
        return Invalid("the crop needs a %s of at least %d, but the image's is %d",
                       i == 0 ? "height" : "width", needed, size);
      }
      shape[2 + i] = !size_.empty() ? size_[i] : IsKnown(size) ? size - needed : kUnknown;
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    return CopyKernel(simd::StridedCopy(x.dtype, ctx.output(0).shape, Strides(x.shape)),
                      border_[1] * x.dim(3) + border_[0]);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> axis = ctx.SoleBatchAxis(0);
    return axis && *axis < 2 ? axis : std::nullopt;
  }

 private:
  std::vector<int64_t> border_;
  std::vector<int64_t> size_;
};

// Boxes are [top, left, bottom, right], where 0 and 1 are the centres of the outermost pixels.
class CropAndResize final : public Operator {
 public:
  explicit CropAndResize(NodeReader& node)
      : nearest_(node.Choice<bool>("mode", {{"bilinear", false}, {"nearest", true}})),
        outside_value_(node.Float("extrapolation_value", 0)) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputType(ctx, kBoxes, "rois", {kFloat32}));
    RETURN_IF_ERROR(CheckInputType(ctx, kImageIndices, "batch_indices", {kInt32, kInt64}));
    RETURN_IF_ERROR(CheckInputType(ctx, kCropSize, "crop_size", {kInt32, kInt64}));
    RETURN_IF_ERROR(CheckRank(ctx.input(kImages), "X", 4, 4));
    RETURN_IF_ERROR(CheckInputShape(ctx, kBoxes, "rois", Shape{kUnknown, 4}));
    const int64_t boxes = ctx.input(kBoxes).dim(0);
    RETURN_IF_ERROR(CheckInputShape(ctx, kImageIndices, "batch_indices", Shape{boxes}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kCropSize, "crop_size", Shape{2}));
    ASSIGN_OR_RETURN(const std::optional<Shape> given, IntList("crop_size", kCropSize).Sizes(ctx));
    const Shape size = given.value_or(Shape(2, kUnknown));
    ctx.set_output_shape(0, Shape{boxes, ctx.input(kImages).dim(1), size[0], size[1]});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const int64_t images = run.input_tensor(kImages).dim(0);
      const Tensor& y = run.output_tensor(0);
      for (int64_t box = 0; box < y.dim(0); ++box) {
        const int64_t image = run.input_tensor(kImageIndices).IntAt(box);
        if (image >= 0 && image < images) continue;
        return Invalid("region %d is in image %d, outside [0, %d)", box, image, images);
      }
      run.parallel().ForRanges(y.dim(0), CeilDiv(kElementGrain / 4, y.size() / y.dim(0)),
                               [&](int64_t begin, int64_t end, int /*worker*/) {
                                 for (int64_t box = begin; box < end; ++box) CropBox(run, box);
                               });
      return absl::OkStatus();
    };
  }

 private:
  enum Input : uint8_t { kImages, kBoxes, kImageIndices, kCropSize };

  // A point between two pixels of one axis.
  struct Sample {
    int64_t low;
    int64_t high;
    float high_weight;
  };

  // Point `i` of `count` from `from` to `to`. Returns nullopt if it lies outside the image, or is
  // NaN.
  std::optional<Sample> SampleAt(float from, float to, int64_t i, int64_t count,
                                 int64_t size) const {
    const auto last = static_cast<float>(size - 1);
    // The last point is computed separately, or rounding could push a box's edge out of the image.
    const float at = count == 1 ? (from + to) / 2 * last
                     : i == count - 1
                         ? to * last
                         : from * last + static_cast<float>(i) *
                                             ((to - from) * last / static_cast<float>(count - 1));
    if (!(at >= 0 && at <= last)) return std::nullopt;
    const auto pixel = [size](float whole) {
      return std::min(static_cast<int64_t>(whole), size - 1);
    };
    if (nearest_) return Sample{pixel(std::round(at)), pixel(std::round(at)), 0};
    return Sample{pixel(std::floor(at)), pixel(std::ceil(at)), at - std::floor(at)};
  }

  float Read(const float* channel, int64_t width, const Sample& y, const Sample& x) const {
    const float* upper = channel + y.low * width;
    const float* lower = channel + y.high * width;
    if (nearest_) return upper[x.low];
    const float top = upper[x.low] + (upper[x.high] - upper[x.low]) * x.high_weight;
    const float bottom = lower[x.low] + (lower[x.high] - lower[x.low]) * x.high_weight;
    return top + (bottom - top) * y.high_weight;
  }

  void CropBox(RunContext& run, int64_t box) const {
    const Tensor& images = run.input_tensor(kImages);
    Tensor& crops = run.output_tensor(0);
    const int64_t channels = images.dim(1);
    const int64_t pixels = images.dim(2) * images.dim(3);
    const int64_t points = crops.dim(2) * crops.dim(3);
    const float* corners = run.input<float>(kBoxes) + box * 4;
    const float* image =
        images.data<float>() + run.input_tensor(kImageIndices).IntAt(box) * channels * pixels;
    float* out = crops.mutable_data<float>() + box * channels * points;
    for (int64_t row = 0; row < crops.dim(2); ++row) {
      const auto y = SampleAt(corners[0], corners[2], row, crops.dim(2), images.dim(2));
      for (int64_t column = 0; column < crops.dim(3); ++column, ++out) {
        const auto x = SampleAt(corners[1], corners[3], column, crops.dim(3), images.dim(3));
        for (int64_t c = 0; c < channels; ++c) {
          out[c * points] =
              y && x ? Read(image + c * pixels, images.dim(3), *y, *x) : outside_value_;
        }
      }
    }
  }

  bool nearest_;
  float outside_value_;
};

}  // namespace

void RegisterCropOps(OperatorRegistry& ops) {
  ops.Add({.name = "Crop", .versions = {1}, .make = FromNode<Crop>, .note = "Retired from ONNX."});
  ops.Add({.name = "CropAndResize",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 4,
           .max_inputs = 4,
           .make = FromNode<CropAndResize>});
}

}  // namespace onnxd
