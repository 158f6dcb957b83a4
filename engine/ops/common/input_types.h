// Type checks for operators that have no ONNX schema, whose inputs the importer cannot check.
#pragma once

#include <string_view>

#include "engine/graph/operator.h"

namespace onnxd {

// Passes if the input is absent, or has no type because an earlier node was refused. So a factory
// may call it too.
inline absl::Status CheckInputType(const NodeInfo& node, int input, std::string_view name,
                                   DTypeSet allowed) {
  const DType type = node.has_input(input) ? node.input(input).dtype : DType::kUndefined;
  if (type == DType::kUndefined || allowed.contains(type)) return absl::OkStatus();
  return Invalid("%s must be %s, but is %v", name, allowed.ToString(), type);
}

}  // namespace onnxd
