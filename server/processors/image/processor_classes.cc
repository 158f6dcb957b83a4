// The defaults are those of transformers 5.27's PIL classes.
#include "server/processors/image/processor_classes.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

using enum ProcessorClass::Family;
using enum ProcessorClass::Edge;
using enum ResampleFilter;

constexpr ColorStatistics kHalves = {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}};
constexpr ColorStatistics kOpenAi = {{0.48145466, 0.4578275, 0.40821073},
                                     {0.26862954, 0.26130258, 0.27577711}};

constexpr ProcessorClass kClasses[] = {
    {"Beit", kPlain, kBicubic, kHalves, 224, kSquare, kSquare, 224, false},
    {"Bit", kPlain, kBicubic, kOpenAi, 224, kShort, kShort, 224, true},
    {"CLIP", kClip, kBicubic, kOpenAi, 224, kShort, kShort, 224, true},
    {"ConvNext", kConvNext, kBicubic, kHalves, 384, kShort},
    {"DeiT", kPlain, kBicubic, kHalves, 256, kSquare, kSquare, 224, true},
    {"Detr", kDetr, kBilinear, kImageNetStatistics, 800, kShort},
    {"EfficientNet", kEfficientNet, kBicubic, kHalves, 346, kSquare, kSquare, 289, false},
    {"Levit", kLevit, kBicubic, kImageNetStatistics, 224, kShort, kShort, 224, true},
    {"MobileNetV1", kPlain, kBilinear, kHalves, 256, kShort, kShort, 224, true},
    {"MobileNetV2", kPlain, kBilinear, kHalves, 256, kShort, kShort, 224, true},
    {"MobileViT", kMobileVit, kBicubic, kHalves, 224, kShort, kShort, 256, true},
    {"PoolFormer", kPoolFormer, kBicubic, kImageNetStatistics, 224, kShort, kShort, 224, true},
    {"Segformer", kSegformer, kBilinear, kImageNetStatistics, 512, kSquare},
    {"Siglip", kPlain, kBicubic, kHalves, 224, kSquare, kShort},
    {"ViT", kPlain, kBilinear, kHalves, 224, kSquare},
    {"Yolos", kYolos, kBilinear, kImageNetStatistics, 800, kShort},
};

constexpr std::pair<std::string_view, std::string_view> kClassOfModelType[] = {
    {"beit", "Beit"},
    {"bit", "Bit"},
    {"clip", "CLIP"},
    {"convnext", "ConvNext"},
    {"convnextv2", "ConvNext"},
    {"cvt", "ConvNext"},
    {"data2vec-vision", "Beit"},
    {"deit", "DeiT"},
    {"detr", "Detr"},
    {"dinat", "ViT"},
    {"dinov2", "Bit"},
    {"efficientnet", "EfficientNet"},
    {"focalnet", "Bit"},
    {"hiera", "Bit"},
    {"ijepa", "ViT"},
    {"levit", "Levit"},
    {"mobilenet_v1", "MobileNetV1"},
    {"mobilenet_v2", "MobileNetV2"},
    {"mobilevit", "MobileViT"},
    {"mobilevitv2", "MobileViT"},
    {"poolformer", "PoolFormer"},
    {"regnet", "ConvNext"},
    {"resnet", "ConvNext"},
    {"segformer", "Segformer"},
    {"siglip", "Siglip"},
    {"swiftformer", "ViT"},
    {"swin", "ViT"},
    {"swinv2", "ViT"},
    {"table-transformer", "Detr"},
    {"vit", "ViT"},
    {"vit_mae", "ViT"},
    {"vit_msn", "ViT"},
    {"yolos", "Yolos"},
};

// Null if there is none.
const ProcessorClass* ClassNamed(std::string_view name) {
  const auto* found = std::ranges::find(kClasses, name, &ProcessorClass::name);
  return found == std::end(kClasses) ? nullptr : found;
}

}  // namespace

absl::StatusOr<const ProcessorClass*> FindProcessorClass(const JsonValue& config,
                                                         std::string_view model_type) {
  for (const std::string_view key : {"image_processor_type", "feature_extractor_type"}) {
    ASSIGN_OR_RETURN(const auto* full_name, config.Optional<std::string>(key));
    if (full_name == nullptr) continue;
    for (const std::string_view suffix :
         {"ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"}) {
      std::string_view name = *full_name;
      if (absl::ConsumeSuffix(&name, suffix) && ClassNamed(name) != nullptr)
        return ClassNamed(name);
    }
    const auto add_name = [](std::string* names, const ProcessorClass& known) {
      names->append(known.name);
    };
    return Unsupported("onnxd lacks the image processor %s; it has those of %s", Quoted(*full_name),
                       absl::StrJoin(kClasses, ", ", add_name));
  }
  for (const auto& [type, name] : kClassOfModelType) {
    if (type == model_type) return ClassNamed(name);
  }
  return Unsupported(
      "there is no \"image_processor_type\", and onnxd knows none for the model type %s",
      Quoted(model_type));
}

}  // namespace onnxd
