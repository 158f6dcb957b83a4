// preprocessor_config.json, read as transformers' PIL classes do. Like them, it ignores the members
// that a class does not use.
#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/image/image_recipe.h"
#include "server/processors/image/image_settings.h"
#include "server/processors/image/processor_classes.h"

namespace onnxd {
namespace {

using Family = ProcessorClass::Family;
using Kind = ResizeRule::Kind;

constexpr int64_t kDetrLongEdge = 1333;

ResizeRule SquareResize(int64_t edge) { return {Kind::kExact, {edge, edge}}; }
ResizeRule ShortEdge(int64_t edge) { return {.kind = Kind::kShortEdge, .short_edge = edge}; }

// A size that is written as an object.
absl::StatusOr<ResizeRule> ReadNamedEdges(const JsonValue& size, std::string_view key) {
  std::vector<std::string_view> names;
  for (const JsonValue::Member& member : *size.As<JsonValue::Object>()) {
    if (size.Find(member.key) != nullptr) names.push_back(member.key);
    if (names.size() > 4) break;
  }
  std::ranges::sort(names);
  const std::string form = absl::StrJoin(names, ", ");
  const Kind kind = form == "height, width"                 ? Kind::kExact
                    : form == "shortest_edge"               ? Kind::kShortEdge
                    : form == "longest_edge, shortest_edge" ? Kind::kDetr
                    : form == "max_height, max_width"       ? Kind::kFitBox
                                                            : Kind::kKeep;
  if (kind == Kind::kKeep || (kind != Kind::kShortEdge && names.size() != 2))
    return Unsupported("onnxd lacks the form of \"%s\" that has the members %s", key, Quoted(form));
  ASSIGN_OR_RETURN(const int64_t first, ReadEdge(*size.Find(names.front()), key));
  ASSIGN_OR_RETURN(const int64_t last, ReadEdge(*size.Find(names.back()), key));
  if (kind == Kind::kExact || kind == Kind::kFitBox) return ResizeRule{kind, {first, last}};
  return ResizeRule{.kind = kind, .short_edge = last, .long_edge = first};
}

// Older files have a number, or a list of the height and the width.
absl::StatusOr<ResizeRule> ReadSize(const JsonValue& size, std::string_view key,
                                    bool number_is_square) {
  if (size.As<JsonValue::Object>() != nullptr) return ReadNamedEdges(size, key);
  if (const auto* list = size.As<JsonValue::Array>()) {
    if (list->size() != 2) return Invalid("as a list, \"%s\" must be [height, width]", key);
    ASSIGN_OR_RETURN(const int64_t height, ReadEdge(list->front(), key));
    ASSIGN_OR_RETURN(const int64_t width, ReadEdge(list->back(), key));
    return ResizeRule{Kind::kExact, {height, width}};
  }
  ASSIGN_OR_RETURN(const int64_t edge, ReadEdge(size, key));
  return number_is_square ? SquareResize(edge) : ShortEdge(edge);
}

class ConfigReader {
 public:
  ConfigReader(const JsonValue& config, const ProcessorClass& defaults)
      : config_(config), defaults_(defaults) {}

  absl::StatusOr<ImageRecipe> Read() {
    RETURN_IF_ERROR(RefusePadding());
    RETURN_IF_ERROR(ReadResize());
    RETURN_IF_ERROR(ReadCrop());
    RETURN_IF_ERROR(ReadLevels());
    if (Is(Family::kMobileVit)) {
      ASSIGN_OR_RETURN(recipe_.bgr, Flag("do_flip_channel_order", true));
    }
    return recipe_;
  }

 private:
  bool Is(Family family) const { return defaults_.family == family; }
  bool IsDetector() const { return Is(Family::kDetr) || Is(Family::kYolos); }

  // In transformers a null replaces the class's default, and so turns a step off.
  bool IsNull(std::string_view key) const {
    return config_.Find(key) == nullptr &&
           std::ranges::any_of(*config_.As<JsonValue::Object>(),
                               [&](const JsonValue::Member& member) { return member.key == key; });
  }

  absl::StatusOr<bool> Flag(std::string_view key, bool fallback) const {
    return config_.Get<bool>(key, fallback && !IsNull(key));
  }

  // Without "pad_size", padding is to the largest image of a batch, which leaves one image alone.
  absl::Status RefusePadding() const {
    ASSIGN_OR_RETURN(const bool pads, Flag("do_pad", IsDetector()));
    if (!pads || config_.Find("pad_size") == nullptr) return absl::OkStatus();
    return Unsupported("onnxd does not pad images to a \"pad_size\"");
  }

  absl::Status ReadResize() {
    ASSIGN_OR_RETURN(const bool resizes, Flag("do_resize", true));
    if (!resizes) return absl::OkStatus();
    ASSIGN_OR_RETURN(const int64_t filter,
                     config_.Get<int64_t>("resample", static_cast<int64_t>(defaults_.filter)));
    if (filter < 0 || filter > static_cast<int64_t>(ResampleFilter::kMagicKernelSharp2021))
      return Unsupported("\"resample\" is %d, which is none of Pillow's filters", filter);
    recipe_.filter = static_cast<ResampleFilter>(filter);

    const JsonValue* size = config_.Find("size");
    ASSIGN_OR_RETURN(
        const bool number_is_square,
        Flag("default_to_square", defaults_.number_is == ProcessorClass::Edge::kSquare));
    recipe_.resize = defaults_.size_is == ProcessorClass::Edge::kSquare
                         ? SquareResize(defaults_.size)
                         : ShortEdge(defaults_.size);
    if (size != nullptr) {
      ASSIGN_OR_RETURN(recipe_.resize, ReadSize(*size, "size", number_is_square && !IsDetector()));
    }
    if (IsDetector()) return AdjustForDetector(size);
    if (Is(Family::kClip)) return AdjustForClip();
    if (Is(Family::kConvNext)) return AdjustForConvNext();
    if (Is(Family::kLevit)) return AdjustForLevit();
    if (Is(Family::kPoolFormer)) return AdjustForPoolFormer();
    return absl::OkStatus();
  }

  absl::Status WrongSizeForm(std::string_view members) const {
    return Invalid("\"size\" must have %s for %sImageProcessor", members, defaults_.name);
  }

  bool HasShortEdge() const {
    return recipe_.resize.kind == Kind::kShortEdge || recipe_.resize.kind == Kind::kDetr;
  }

  // Older files have the long edge in "max_size".
  absl::Status AdjustForDetector(const JsonValue* size) {
    ResizeRule& rule = recipe_.resize;
    if (rule.kind == Kind::kShortEdge) {
      if (size != nullptr && (size->As<int64_t>() == nullptr || IsNull("max_size")))
        return WrongSizeForm("a \"longest_edge\" beside its \"shortest_edge\"");
      rule.kind = Kind::kDetr;
      rule.long_edge = kDetrLongEdge;
      if (const JsonValue* max_size = config_.Find("max_size"); max_size && size) {
        ASSIGN_OR_RETURN(rule.long_edge, ReadEdge(*max_size, "max_size"));
      }
    }
    if (rule.kind == Kind::kDetr && Is(Family::kYolos)) rule.kind = Kind::kYolos;
    return absl::OkStatus();
  }

  absl::Status AdjustForClip() {
    ASSIGN_OR_RETURN(const bool square, Flag("use_square_size", false));
    if (square) recipe_.resize = SquareResize(defaults_.size);
    return absl::OkStatus();
  }

  absl::Status AdjustForConvNext() {
    if (!HasShortEdge()) return WrongSizeForm("a \"shortest_edge\"");
    const int64_t edge = recipe_.resize.short_edge;
    recipe_.resize = SquareResize(edge);
    if (edge >= 384) return absl::OkStatus();
    ASSIGN_OR_RETURN(const double crop_pct, config_.GetNumber("crop_pct", 0.875));
    ASSIGN_OR_RETURN(const int64_t before_crop, EdgeBeforeCrop(edge, crop_pct));
    recipe_.resize = ShortEdge(before_crop);
    recipe_.crops.push_back({edge, edge});
    return absl::OkStatus();
  }

  absl::Status AdjustForLevit() {
    ResizeRule& rule = recipe_.resize;
    if (rule.kind == Kind::kFitBox) return WrongSizeForm("a \"shortest_edge\" or a \"height\"");
    if (HasShortEdge())
      rule = ShortEdge(static_cast<int64_t>(256.0 / 224 * static_cast<double>(rule.short_edge)));
    return absl::OkStatus();
  }

  absl::Status AdjustForPoolFormer() {
    if (IsNull("crop_pct")) return absl::OkStatus();
    ResizeRule& rule = recipe_.resize;
    if (rule.kind == Kind::kFitBox) return WrongSizeForm("a \"shortest_edge\" or a \"height\"");
    ASSIGN_OR_RETURN(const double crop_pct, config_.GetNumber("crop_pct", 0.9));
    const ImageSize box = HasShortEdge() ? ImageSize{rule.short_edge, rule.short_edge} : rule.box;
    ASSIGN_OR_RETURN(const int64_t height, EdgeBeforeCrop(box.height, crop_pct));
    ASSIGN_OR_RETURN(const int64_t width, EdgeBeforeCrop(box.width, crop_pct));
    rule = box.height == box.width ? ShortEdge(height) : ResizeRule{Kind::kExact, {height, width}};
    return absl::OkStatus();
  }

  absl::Status ReadCrop() {
    if (IsDetector() || Is(Family::kSegformer)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool crops, Flag("do_center_crop", defaults_.crops));
    if (!crops) return absl::OkStatus();
    ResizeRule crop = SquareResize(defaults_.crop_size);
    if (const JsonValue* size = config_.Find("crop_size")) {
      ASSIGN_OR_RETURN(crop, ReadSize(*size, "crop_size", true));
    }
    if (crop.kind != Kind::kExact || crop.box.height == 0)
      return Invalid("\"do_center_crop\" needs a \"crop_size\" with a height and a width");
    recipe_.crops.push_back(crop.box);
    return absl::OkStatus();
  }

  // Rescaling is in float64 and the rest in float32, as in NumPy.
  absl::Status ReadLevels() {
    ASSIGN_OR_RETURN(const bool rescales, Flag("do_rescale", true));
    ASSIGN_OR_RETURN(const double factor, config_.GetNumber("rescale_factor", 1.0 / 255));
    if (!(std::abs(factor) < 1e30)) return Invalid("\"rescale_factor\" is %g", factor);
    ASSIGN_OR_RETURN(bool normalizes, Flag("do_normalize", true));
    if (Is(Family::kMobileVit)) normalizes = false;
    bool offsets = false;
    bool divides_again = false;
    if (Is(Family::kEfficientNet)) {
      ASSIGN_OR_RETURN(offsets, Flag("rescale_offset", false));
      ASSIGN_OR_RETURN(divides_again, Flag("include_top", true));
    }
    ColorStatistics colors = defaults_.colors;
    if (normalizes || divides_again) {
      ASSIGN_OR_RETURN(colors, ReadStatistics(config_, "image_mean", "image_std", colors));
    }
    for (int c = 0; c < 3; ++c) {
      const auto mean = static_cast<float>(colors.mean[c]);
      const auto deviation = static_cast<float>(colors.deviation[c]);
      for (int level = 0; level < 256; ++level) {
        auto value = static_cast<float>(rescales ? level * factor : level);
        if (rescales && offsets) value -= 1;
        if (normalizes) value = (value - mean) / deviation;
        recipe_.levels[c][level] = divides_again ? value / deviation : value;
      }
    }
    return absl::OkStatus();
  }

  const JsonValue& config_;
  const ProcessorClass& defaults_;
  ImageRecipe recipe_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ImageProcessor>> MakeImageProcessor(const JsonValue& config,
                                                                   std::string_view model_type) {
  if (config.As<JsonValue::Object>() == nullptr)
    return Invalid("the configuration must be an object, but is %s", config.KindName());
  ASSIGN_OR_RETURN(const ProcessorClass* defaults, FindProcessorClass(config, model_type));
  ASSIGN_OR_RETURN(const ImageRecipe recipe, ConfigReader(config, *defaults).Read());
  return MakeRecipeProcessor(recipe);
}

}  // namespace onnxd
