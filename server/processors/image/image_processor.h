// Turns an image file into a model's input, as transformers' PIL processors and timm do.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "engine/tensor/tensor.h"
#include "server/common/json_reader.h"

namespace onnxd {

struct PreparedImage {
  // float32 [1,3,H,W].
  Tensor pixels;
  // Of the original image, once it is upright.
  int64_t width = 0;
  int64_t height = 0;
};

// Immutable and thread-safe.
class ImageProcessor {
 public:
  virtual ~ImageProcessor() = default;

  // Reads only the header of `file`, a JPEG, PNG or WebP. Refuses other formats by name, and an
  // image that has, or would be resized to, more than `max_pixels` (--max-image-pixels).
  virtual absl::Status Check(std::string_view file, int64_t max_pixels) const = 0;
  // Checks, decodes, turns upright, resizes, crops and normalizes.
  virtual absl::StatusOr<PreparedImage> Prepare(std::string_view file, int64_t max_pixels,
                                                const RunControl& control) const = 0;

  // The shape of `pixels`, with kUnknown for the sizes that depend on the image.
  virtual Shape output_shape() const = 0;
};

// From the content of preprocessor_config.json. `model_type`, from config.json, chooses the
// defaults if the file names no class. A class or step that onnxd lacks is UNIMPLEMENTED.
absl::StatusOr<std::unique_ptr<ImageProcessor>> MakeImageProcessor(const JsonValue& config,
                                                                   std::string_view model_type);

// From timm's pretrained_cfg.
absl::StatusOr<std::unique_ptr<ImageProcessor>> MakeTimmProcessor(const JsonValue& pretrained_cfg);

}  // namespace onnxd
