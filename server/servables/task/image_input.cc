#include "server/servables/task/image_input.h"

#include <array>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/image/image_processor.h"
#include "server/servables/task/base64_file.h"
#include "server/servables/task/graph_inputs.h"

namespace onnxd {
namespace {

constexpr std::string_view kPreprocessorFile = "preprocessor_config.json";
constexpr std::string_view kMaskInput = "pixel_mask";

class ImageInput final : public Preprocessor {
 public:
  ImageInput(std::unique_ptr<ImageProcessor> processor, std::string pixels_name,
             std::optional<ValueSpec> mask, int64_t max_pixels)
      : processor_(std::move(processor)),
        pixels_name_(std::move(pixels_name)),
        mask_(std::move(mask)),
        max_pixels_(max_pixels) {}

  absl::Status Examine(TaskItem& item, const TaskOptions& options,
                       const RunControl&) const override {
    if (options.base64_files) {
      ASSIGN_OR_RETURN(item.decoded, DecodeBase64File(item.content, "an image file"));
      item.content = *item.decoded.data<std::string>();
    }
    return processor_->Check(item.content, max_pixels_);
  }

  absl::Status ListTokens(TaskItem&, const TaskOptions&, const RunControl&) const override {
    return Invalid("an image has no tokens");
  }

  absl::StatusOr<std::vector<NamedValue>> GraphInputs(TaskItem& item,
                                                      const RunControl& control) const override {
    ASSIGN_OR_RETURN(const PreparedImage image,
                     processor_->Prepare(item.content, max_pixels_, control));
    item.content = {};
    item.decoded = {};
    item.width = image.width;
    item.height = image.height;
    std::vector<NamedValue> values = {{pixels_name_, image.pixels}};
    if (!mask_) return values;
    // Nothing is padded, so the mask is all ones. Some exports fix its size, and resize it.
    Shape shape = {1, image.pixels.dim(2), image.pixels.dim(3)};
    for (size_t axis = 1; axis < mask_->shape.size(); ++axis) {
      if (IsKnown(mask_->shape[axis])) shape[axis] = mask_->shape[axis];
    }
    ASSIGN_OR_RETURN(Tensor ones, IntegerTensor(mask_->dtype, shape, [](int64_t) { return 1; }));
    values.push_back({mask_->name, std::move(ones)});
    return values;
  }

 private:
  const std::unique_ptr<ImageProcessor> processor_;
  const std::string pixels_name_;
  const std::optional<ValueSpec> mask_;
  const int64_t max_pixels_;
};

std::unique_ptr<ImageProcessor> ReadProcessor(TaskFolder& folder) {
  std::unique_ptr<ImageProcessor> processor;
  std::string model_type;
  bool is_timm = false;
  folder.Read(kModelConfigFile, [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(model_type, config.Get<std::string>("model_type", ""));
    is_timm = TimmConfig(config) != nullptr;
    if (!is_timm) return absl::OkStatus();
    ASSIGN_OR_RETURN(processor, MakeTimmProcessor(*TimmConfig(config)));
    return absl::OkStatus();
  });
  if (is_timm) return processor;
  if (!folder.Has(kPreprocessorFile)) {
    folder.Lacks(kPreprocessorFile);
    return nullptr;
  }
  folder.Read(kPreprocessorFile, [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(processor, MakeImageProcessor(config, model_type));
    return absl::OkStatus();
  });
  return processor;
}

absl::Status CheckPixels(const ValueSpec& input, const Shape& prepared) {
  bool fits = input.dtype == DType::kFloat32;
  for (size_t axis = 1; axis < prepared.size(); ++axis) {
    fits = fits && (!IsKnown(input.shape[axis]) || input.shape[axis] == prepared[axis]);
  }
  if (fits) return absl::OkStatus();
  return Invalid("the input %s is %s, but the folder's preprocessing gives float32%s",
                 Quoted(input.name), input.TypeString(), ShapeString(prepared));
}

}  // namespace

const ValueSpec* PixelInput(const ModelSummary& graph) {
  const ValueSpec* found = nullptr;
  for (const ValueSpec& input : graph.inputs) {
    if (input.optional || !IsFloat(input.dtype) || input.shape.size() != 4) continue;
    if (found != nullptr) return nullptr;
    found = &input;
  }
  return found;
}

const JsonValue* TimmConfig(const JsonValue& config) {
  if (const JsonValue* nested = config.Find("pretrained_cfg")) return nested;
  const bool at_top = config.Find("input_size") != nullptr && config.Find("mean") != nullptr;
  return at_top ? &config : nullptr;
}

void AddImageInput(TaskFolder& folder, Task& task) {
  std::unique_ptr<ImageProcessor> processor = ReadProcessor(folder);
  const ValueSpec* pixels = PixelInput(folder.graph());
  if (pixels == nullptr) {
    return folder.BlameGraph(Invalid("an image task needs one input of floats with 4 axes"));
  }
  folder.BlameGraph(CheckGraphInputs(folder.graph(),
                                     std::to_array<std::string_view>({pixels->name, kMaskInput})));
  std::optional<ValueSpec> mask;
  if (const ValueSpec* input = folder.Input(kMaskInput); input != nullptr && !input->has_default) {
    folder.BlameGraph(CheckIntegerInput(*input, 3));
    mask = *input;
  }
  if (processor == nullptr) return;
  folder.BlameGraph(CheckPixels(*pixels, processor->output_shape()));
  task.info.inputs = {
      {.name = std::string(kImageInput), .dtype = DType::kString, .dims = {kUnknown}}};
  task.preprocessor = std::make_unique<ImageInput>(
      std::move(processor), pixels->name, std::move(mask), task.info.limits.max_image_pixels);
}

}  // namespace onnxd
