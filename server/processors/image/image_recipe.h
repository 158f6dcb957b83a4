// The steps that every supported configuration comes down to.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "server/processors/image/filter_taps.h"
#include "server/processors/image/image_processor.h"
#include "server/processors/image/resize_rule.h"

namespace onnxd {

struct ImageRecipe {
  // Which way a center crop leans when the margins cannot be equal.
  enum class Centering : uint8_t { kTransformers, kTorchvision };

  ResizeRule resize;
  ResampleFilter filter = ResampleFilter::kBilinear;
  // Center crops, in order. One that is larger than the image pads it with `fill`.
  std::vector<ImageSize> crops;
  Centering centering = Centering::kTransformers;
  std::array<uint8_t, 3> fill = {};
  // What each 8-bit level of red, green and blue becomes, once rescaled and normalized.
  std::array<std::array<float, 256>, 3> levels = {};
  bool bgr = false;
};

std::unique_ptr<ImageProcessor> MakeRecipeProcessor(const ImageRecipe& recipe);

}  // namespace onnxd
