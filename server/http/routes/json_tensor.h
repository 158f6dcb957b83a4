// Reads a tensor's elements from JSON text, without a tree of values in between.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// Parses flat or nested data, which kJsonPadding must follow. Without a `shape`, the nesting
// determines the tensor's shape.
absl::StatusOr<Tensor> TensorFromJson(std::string_view text, DType dtype,
                                      std::optional<Dims> shape);

}  // namespace onnxd
