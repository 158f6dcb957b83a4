// How transformers and timm choose the size of a resized image.
#pragma once

#include <cstdint>

namespace onnxd {

struct ImageSize {
  int64_t height = 0;
  int64_t width = 0;
};

struct ResizeRule {
  enum class Kind : uint8_t {
    kKeep,
    kExact,         // To `box`, whatever the aspect ratio.
    kShortEdge,     // The short edge becomes `short_edge`.
    kDetr,          // The same, unless the long edge would then exceed `long_edge`.
    kYolos,         // Nearly the same as kDetr, and then down to multiples of 16.
    kFitBox,        // The largest size inside `box`, rounded down.
    kTimmFitBox,    // The same, rounded to nearest.
    kTimmCoverBox,  // The smallest size that covers `box`, rounded to nearest.
  };

  Kind kind = Kind::kKeep;
  ImageSize box;
  int64_t short_edge = 0;
  int64_t long_edge = 0;

  // An edge of the result is 0 if the image is too narrow for the rule.
  ImageSize Apply(ImageSize image) const;
};

}  // namespace onnxd
