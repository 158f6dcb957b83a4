// timm's pretrained_cfg, read as timm.data.create_transform does for evaluation.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/image/image_recipe.h"
#include "server/processors/image/image_settings.h"

namespace onnxd {
namespace {

absl::StatusOr<ImageSize> ReadInputSize(const JsonValue& config) {
  ASSIGN_OR_RETURN(const auto* sizes, config.Optional<JsonValue::Array>("input_size"));
  if (sizes == nullptr) return ImageSize{224, 224};
  if (sizes->size() != 3) return Invalid("\"input_size\" must be [channels, height, width]");
  ASSIGN_OR_RETURN(const int64_t channels, ReadEdge((*sizes)[0], "input_size"));
  if (channels != 3) {
    return Unsupported("\"input_size\" is for %d channels, but onnxd prepares only RGB images",
                       channels);
  }
  ASSIGN_OR_RETURN(const int64_t height, ReadEdge((*sizes)[1], "input_size"));
  ASSIGN_OR_RETURN(const int64_t width, ReadEdge((*sizes)[2], "input_size"));
  return ImageSize{height, width};
}

absl::StatusOr<ResampleFilter> ReadInterpolation(const JsonValue& config) {
  using enum ResampleFilter;
  constexpr std::pair<std::string_view, ResampleFilter> kFilters[] = {
      {"nearest", kNearest}, {"bilinear", kBilinear}, {"bicubic", kBicubic},
      {"box", kBox},         {"hamming", kHamming},   {"lanczos", kLanczos}};
  ASSIGN_OR_RETURN(const auto* wanted, config.Optional<std::string>("interpolation"));
  if (wanted == nullptr) return kBicubic;
  for (const auto& [name, filter] : kFilters) {
    if (name == *wanted) return filter;
  }
  return Unsupported("onnxd lacks the \"interpolation\" %s", Quoted(*wanted));
}

absl::StatusOr<ResizeRule> ReadResizeRule(const JsonValue& config, ImageSize input) {
  using enum ResizeRule::Kind;
  ASSIGN_OR_RETURN(const double crop_pct, config.GetNumber("crop_pct", 0.875));
  ImageSize box;
  ASSIGN_OR_RETURN(box.height, EdgeBeforeCrop(input.height, crop_pct));
  ASSIGN_OR_RETURN(box.width, EdgeBeforeCrop(input.width, crop_pct));
  ASSIGN_OR_RETURN(const auto* given_mode, config.Optional<std::string>("crop_mode"));
  const std::string mode = given_mode != nullptr ? *given_mode : "center";
  if (mode == "squash") return ResizeRule{kExact, box};
  if (mode == "border") return ResizeRule{kTimmFitBox, box};
  if (mode != "center") return Unsupported("onnxd lacks the \"crop_mode\" %s", Quoted(mode));
  if (box.height != box.width) return ResizeRule{kTimmCoverBox, box};
  return ResizeRule{.kind = kShortEdge, .short_edge = box.height};
}

}  // namespace

absl::StatusOr<std::unique_ptr<ImageProcessor>> MakeTimmProcessor(const JsonValue& pretrained_cfg) {
  if (pretrained_cfg.As<JsonValue::Object>() == nullptr)
    return Invalid("\"pretrained_cfg\" must be an object, but is %s", pretrained_cfg.KindName());
  ASSIGN_OR_RETURN(const ImageSize input, ReadInputSize(pretrained_cfg));
  ImageRecipe recipe = {.crops = {input}, .centering = ImageRecipe::Centering::kTorchvision};
  ASSIGN_OR_RETURN(recipe.resize, ReadResizeRule(pretrained_cfg, input));
  ASSIGN_OR_RETURN(recipe.filter, ReadInterpolation(pretrained_cfg));
  ASSIGN_OR_RETURN(const ColorStatistics colors,
                   ReadStatistics(pretrained_cfg, "mean", "std", kImageNetStatistics));
  for (int c = 0; c < 3; ++c) {
    if (recipe.resize.kind == ResizeRule::Kind::kTimmFitBox)
      recipe.fill[c] = static_cast<uint8_t>(std::rint(std::clamp(255 * colors.mean[c], 0., 255.)));
    for (int level = 0; level < 256; ++level) {
      recipe.levels[c][level] =
          (static_cast<float>(level) / 255 - static_cast<float>(colors.mean[c])) /
          static_cast<float>(colors.deviation[c]);
    }
  }
  return MakeRecipeProcessor(recipe);
}

}  // namespace onnxd
