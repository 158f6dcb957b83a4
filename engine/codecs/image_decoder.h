// Decodes JPEG, PNG and WebP files to the pixels that Pillow's convert("RGB") gives.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

enum class ImageFormat : uint8_t { kJpeg, kPng, kWebp };

// How to turn a stored image upright: swap its axes, and then mirror the result.
struct Orientation {
  bool transpose = false;
  bool mirror_x = false;
  bool mirror_y = false;
};

struct ImageHeader {
  ImageFormat format = ImageFormat::kJpeg;
  // As stored. Each is from 1 to 2^31 - 1.
  int64_t width = 0;
  int64_t height = 0;
  Orientation orientation;

  int64_t upright_width() const { return orientation.transpose ? height : width; }
  int64_t upright_height() const { return orientation.transpose ? width : height; }
};

// Decodes no pixels, and allocates nothing that grows with their number. A known format or variant
// that onnxd lacks is UNIMPLEMENTED. Anything else that is not an image is INVALID_ARGUMENT.
absl::StatusOr<ImageHeader> ReadImageHeader(std::string_view file);

// Returns uint8 [height,width,3] as stored, without applying the orientation. Of an animation it
// returns the first frame. `header` must be that of `file`. A cut or damaged file is
// INVALID_ARGUMENT. The libraries' working memory counts against the budget too.
absl::StatusOr<Tensor> DecodeImage(std::string_view file, const ImageHeader& header,
                                   const RunControl& control);

}  // namespace onnxd
