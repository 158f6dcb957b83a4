#pragma once

#include <string_view>

#include "engine/graph/operator.h"

namespace onnxd {

// Refuses a shape that cannot be the expected one, in which kUnknown stands for any size.
absl::Status CheckShape(std::string_view name, Dims shape, Dims expected);

// The same for an input, which passes if it is absent.
absl::Status CheckInputShape(const NodeInfo& node, int input, std::string_view name, Dims expected);

}  // namespace onnxd
