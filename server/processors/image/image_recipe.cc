#include "server/processors/image/image_recipe.h"

#include <algorithm>
#include <cmath>

#include "engine/base/status.h"
#include "engine/codecs/image_decoder.h"
#include "server/processors/image/resample.h"

namespace onnxd {
namespace {

// One axis of the output. Its pixel i is pixel `origin + i` of the resized image if that lies in
// the range of `resize`, and padding otherwise.
struct OutputAxis {
  AxisResize resize;
  int64_t origin = 0;
  int64_t size = 0;

  OutputAxis(int64_t from, int64_t to) : resize{from, to, 0, to}, size(to) {}

  void Crop(int64_t new_size, ImageRecipe::Centering centering) {
    const double margin = static_cast<double>(size - new_size) / 2;
    const double offset = centering == ImageRecipe::Centering::kTransformers ? std::floor(margin)
                          : margin < 0                                       ? std::ceil(margin)
                                                                             : std::rint(margin);
    origin += static_cast<int64_t>(offset);
    size = new_size;
    resize.begin = std::max(resize.begin, origin);
    resize.end = std::min(resize.end, origin + size);
  }

  int64_t padding_before() const { return resize.begin - origin; }
  int64_t visible() const { return resize.end - resize.begin; }
};

struct Plan {
  ImageHeader header;
  OutputAxis x;
  OutputAxis y;
};

absl::Status CheckPixels(std::string_view verb, ImageSize size, int64_t max_pixels) {
  // The kernels index an axis with 32 bits.
  if (size.width <= max_pixels / size.height && std::max(size.width, size.height) <= INT32_MAX)
    return absl::OkStatus();
  return Invalid("the image %s %dx%d pixels, and the limit is %d (--max-image-pixels)", verb,
                 size.width, size.height, max_pixels);
}

// The codecs call a format that they lack UNIMPLEMENTED, which HTTP reports as a server's error and
// clients retry. Here it is the request's fault.
absl::Status BlameRequest(const absl::Status& status) {
  return absl::IsUnimplemented(status) ? absl::InvalidArgumentError(status.message()) : status;
}

class RecipeProcessor final : public ImageProcessor {
 public:
  explicit RecipeProcessor(ImageRecipe recipe) : recipe_(std::move(recipe)) {}

  absl::Status Check(std::string_view file, int64_t max_pixels) const override {
    return MakePlan(file, max_pixels).status();
  }

  absl::StatusOr<PreparedImage> Prepare(std::string_view file, int64_t max_pixels,
                                        const RunControl& control) const override {
    ASSIGN_OR_RETURN(const Plan plan, MakePlan(file, max_pixels));
    ASSIGN_OR_RETURN(const ResampledImage image, DecodeAndResample(file, plan, control));
    ASSIGN_OR_RETURN(Tensor pixels, Normalize(image, plan, control));
    return PreparedImage{std::move(pixels), plan.x.resize.from, plan.y.resize.from};
  }

  Shape output_shape() const override {
    ImageSize size = {kUnknown, kUnknown};
    if (recipe_.resize.kind == ResizeRule::Kind::kExact) size = recipe_.resize.box;
    if (!recipe_.crops.empty()) size = recipe_.crops.back();
    return {1, 3, size.height, size.width};
  }

 private:
  absl::StatusOr<Plan> MakePlan(std::string_view file, int64_t max_pixels) const {
    const absl::StatusOr<ImageHeader> header = ReadImageHeader(file);
    if (!header.ok()) return BlameRequest(header.status());
    const ImageSize original = {header->upright_height(), header->upright_width()};
    RETURN_IF_ERROR(CheckPixels("has", original, max_pixels));
    const ImageSize resized = recipe_.resize.Apply(original);
    if (resized.width == 0 || resized.height == 0) {
      return Invalid("the image is too narrow: its %dx%d pixels would be resized to %dx%d",
                     original.width, original.height, resized.width, resized.height);
    }
    RETURN_IF_ERROR(CheckPixels("would be resized to", resized, max_pixels));

    Plan plan = {*header, {original.width, resized.width}, {original.height, resized.height}};
    for (const ImageSize& crop : recipe_.crops) {
      plan.x.Crop(crop.width, recipe_.centering);
      plan.y.Crop(crop.height, recipe_.centering);
    }
    RETURN_IF_ERROR(CheckPixels("would be padded to", {plan.y.size, plan.x.size}, max_pixels));
    return plan;
  }

  absl::StatusOr<ResampledImage> DecodeAndResample(std::string_view file, const Plan& plan,
                                                   const RunControl& control) const {
    const absl::StatusOr<Tensor> stored = DecodeImage(file, plan.header, control);
    if (!stored.ok()) return BlameRequest(stored.status());
    // A crop that pads and then a smaller one can leave nothing of a tiny image.
    if (plan.x.visible() <= 0 || plan.y.visible() <= 0) return ResampledImage();
    return Resample(*stored, plan.header.orientation, plan.x.resize, plan.y.resize, recipe_.filter,
                    control);
  }

  absl::StatusOr<Tensor> Normalize(const ResampledImage& image, const Plan& plan,
                                   const RunControl& control) const {
    const OutputAxis& x = plan.x;
    const OutputAxis& y = plan.y;
    ASSIGN_OR_RETURN(Tensor pixels, Tensor::Allocate(DType::kFloat32, Shape{1, 3, y.size, x.size}));
    for (int64_t row = 0; row < y.size; ++row) {
      RETURN_IF_ERROR(control.Check());
      const int64_t image_row = row - y.padding_before();
      const bool visible = image_row >= 0 && image_row < y.visible() && x.visible() > 0;
      for (int color = 0; color < 3; ++color) {
        const auto& levels = recipe_.levels[color];
        const int channel = recipe_.bgr ? 2 - color : color;
        float* to = pixels.mutable_data<float>() + (channel * y.size + row) * x.size;
        if (!visible || x.visible() < x.size) std::fill_n(to, x.size, levels[recipe_.fill[color]]);
        if (!visible) continue;
        to += x.padding_before();
        const uint8_t* const from = image.pixel(0, image_row) + color;
        for (int64_t i = 0; i < x.visible(); ++i) to[i] = levels[from[i * image.x_stride]];
      }
    }
    return pixels;
  }

  ImageRecipe recipe_;
};

}  // namespace

std::unique_ptr<ImageProcessor> MakeRecipeProcessor(const ImageRecipe& recipe) {
  return std::make_unique<RecipeProcessor>(recipe);
}

}  // namespace onnxd
