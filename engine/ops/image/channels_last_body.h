#pragma once

#include <string_view>

#include "engine/ops/common/function_operator.h"
#include "engine/ops/image/layout.h"

namespace onnxd {

// For an operator whose input X and output Y are channels-last in the model file. `nodes` computes
// `y` from `x`, both channels-first. The channels-last pass removes the transposes where it can.
inline OperatorOr FinishChannelsLast(const NodeInfo& node, FunctionBody body, int64_t rank,
                                     std::string_view nodes) {
  if (HasRefusedInput(node)) return nullptr;
  if (rank < 3 || rank > 8) {
    return Unsupported("a channels-last input must have a rank from 3 to 8 that is known at load");
  }
  body.Add("%s %s %s", TransposeNode("x", "X", ToChannelsFirst(static_cast<int>(rank))), nodes,
           TransposeNode("Y", "y", ToChannelsLast(static_cast<int>(rank))));
  return std::move(body).Finish();
}

}  // namespace onnxd
