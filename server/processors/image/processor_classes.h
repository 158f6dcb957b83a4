// transformers' image processor classes, whose defaults preprocessor_config.json leaves out.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/processors/image/filter_taps.h"
#include "server/processors/image/image_settings.h"

namespace onnxd {

struct ProcessorClass {
  // The classes that do more than change the defaults.
  enum class Family : uint8_t {
    kPlain,
    kClip,
    kConvNext,
    kDetr,
    kEfficientNet,
    kLevit,
    kMobileVit,
    kPoolFormer,
    kSegformer,
    kYolos,
  };
  enum class Edge : uint8_t { kSquare, kShort };

  // Without "ImageProcessor".
  std::string_view name;
  Family family = Family::kPlain;
  ResampleFilter filter = ResampleFilter::kBicubic;
  ColorStatistics colors;
  // The default size, and what it measures.
  int64_t size = 224;
  Edge size_is = Edge::kSquare;
  // What a "size" that is a bare number measures.
  Edge number_is = size_is;
  // The default crop, or 0 if there is none, and whether it is on by default.
  int64_t crop_size = 0;
  bool crops = false;
};

// The class that `config` names, by its present or an earlier name, or else that of `model_type`.
absl::StatusOr<const ProcessorClass*> FindProcessorClass(const JsonValue& config,
                                                         std::string_view model_type);

}  // namespace onnxd
