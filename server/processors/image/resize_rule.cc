// Sizes are computed in double and in the same order as in Python, whose truncations they must
// match.
#include "server/processors/image/resize_rule.h"

#include <algorithm>
#include <cmath>

namespace onnxd {
namespace {

int64_t Truncate(double value) { return static_cast<int64_t>(value); }
// To even, like Python's round().
int64_t Round(double value) { return std::llrint(value); }

ImageSize ScaleEdges(const ResizeRule& rule, ImageSize image) {
  using enum ResizeRule::Kind;
  const auto shorter = static_cast<double>(std::min(image.height, image.width));
  const auto longer = static_cast<double>(std::max(image.height, image.width));
  const bool portrait = image.width < image.height;
  auto target = static_cast<double>(rule.short_edge);
  if (const auto limit = static_cast<double>(rule.long_edge);
      rule.kind != kShortEdge && longer / shorter * target > limit) {
    target = limit * shorter / longer;
  }
  ImageSize size = {Round(target), Truncate(target * longer / shorter)};
  if (portrait) std::swap(size.height, size.width);
  // If the short edge keeps its length, so does the long one, even beyond the limit.
  if (Round(target) == Truncate(shorter) && !(rule.kind == kYolos && portrait)) size = image;
  if (rule.kind == kYolos) size = {size.height / 16 * 16, size.width / 16 * 16};
  return size;
}

}  // namespace

ImageSize ResizeRule::Apply(ImageSize image) const {
  const auto height = static_cast<double>(image.height);
  const auto width = static_cast<double>(image.width);
  const auto box_height = static_cast<double>(box.height);
  const auto box_width = static_cast<double>(box.width);
  switch (kind) {
    case Kind::kKeep:
      break;
    case Kind::kExact:
      return box;
    case Kind::kShortEdge:
    case Kind::kDetr:
    case Kind::kYolos:
      return ScaleEdges(*this, image);
    case Kind::kFitBox: {
      const double scale = std::min(box_height / height, box_width / width);
      return {Truncate(height * scale), Truncate(width * scale)};
    }
    case Kind::kTimmFitBox:
    case Kind::kTimmCoverBox: {
      const auto [least, most] = std::minmax({height / box_height, width / box_width});
      const double ratio = kind == Kind::kTimmFitBox ? most : least;
      return {Round(height / ratio), Round(width / ratio)};
    }
  }
  return image;
}

}  // namespace onnxd
