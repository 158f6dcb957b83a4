// What the runtime needs to know of Concat, to extend a tensor without copying it.
#pragma once

#include <optional>
#include <span>

#include "engine/graph/operator.h"

namespace onnxd {

// The output's shape, if `op` is a Concat that accepts these inputs and would place their elements
// end to end. It does so when every dimension before its axis is 1.
std::optional<Shape> EndToEndShape(const Operator& op, std::span<const Value* const> inputs);

}  // namespace onnxd
