#include "server/processors/image/image_settings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/base/status.h"

namespace onnxd {
namespace {

// Far above any model's input, and low enough that products with an image's edge are exact doubles.
constexpr int64_t kMaxEdge = 1 << 20;

absl::StatusOr<PerColor> ReadPerColor(const JsonValue& config, std::string_view key,
                                      PerColor colors) {
  const JsonValue* value = config.Find(key);
  if (value == nullptr) return colors;
  const auto* list = value->As<JsonValue::Array>();
  if (list != nullptr && list->size() != colors.size()) {
    return Unsupported("\"%s\" is for %d channels, but onnxd prepares only RGB images", key,
                       list->size());
  }
  for (size_t c = 0; c < colors.size(); ++c) {
    const std::optional<double> number = (list != nullptr ? (*list)[c] : *value).Number();
    if (!number || !(std::abs(*number) <= std::numeric_limits<float>::max()))
      return Invalid("\"%s\" must be a finite number, or a list of three", key);
    colors[c] = *number;
  }
  return colors;
}

}  // namespace

absl::StatusOr<ColorStatistics> ReadStatistics(const JsonValue& config, std::string_view mean_key,
                                               std::string_view deviation_key,
                                               const ColorStatistics& fallback) {
  ASSIGN_OR_RETURN(const PerColor mean, ReadPerColor(config, mean_key, fallback.mean));
  ASSIGN_OR_RETURN(const PerColor deviation,
                   ReadPerColor(config, deviation_key, fallback.deviation));
  if (std::ranges::any_of(deviation, [](double value) { return static_cast<float>(value) == 0; }))
    return Invalid("\"%s\" must not be 0, since pixels are divided by it", deviation_key);
  return ColorStatistics{mean, deviation};
}

absl::StatusOr<int64_t> ReadEdge(const JsonValue& value, std::string_view key) {
  const auto* edge = value.As<int64_t>();
  if (edge == nullptr || *edge < 1 || *edge > kMaxEdge)
    return Invalid("\"%s\" must give whole numbers of pixels, from 1 to %d", key, kMaxEdge);
  return *edge;
}

absl::StatusOr<int64_t> EdgeBeforeCrop(int64_t edge, double crop_pct) {
  const double scaled = crop_pct > 0 ? static_cast<double>(edge) / crop_pct : 0;
  if (scaled < 1 || scaled > 2 * kMaxEdge)
    return Invalid("\"crop_pct\" is %g, but should be a fraction such as 0.875", crop_pct);
  return static_cast<int64_t>(scaled);
}

}  // namespace onnxd
