#include "engine/ops/common/input_shapes.h"

#include <algorithm>
#include <functional>

namespace onnxd {

absl::Status CheckShape(std::string_view name, Dims shape, Dims expected) {
  if (std::ranges::equal(shape, expected, std::not_fn(SurelyDiffer))) return absl::OkStatus();
  return Invalid("%s must have shape %s, but has %s", name, ShapeString(expected),
                 ShapeString(shape));
}

absl::Status CheckInputShape(const NodeInfo& node, int input, std::string_view name,
                             Dims expected) {
  return node.has_input(input) ? CheckShape(name, node.input(input).shape, expected)
                               : absl::OkStatus();
}

}  // namespace onnxd
