#pragma once

#include <string_view>

#include "engine/graph/operator.h"

namespace onnxd {

// Rejects a shape that cannot match `expected`, where kUnknown matches any size.
absl::Status CheckShape(std::string_view name, Dims shape, Dims expected);

// CheckShape for an input. An absent input passes.
absl::Status CheckInputShape(const NodeInfo& node, int input, std::string_view name, Dims expected);

}  // namespace onnxd
