#pragma once

#include "engine/import/nodes/node_order.h"
#include "engine/import/scope.h"

namespace onnxd {

// Checks one node, reports all its errors, and defines its outputs in the scope, valid or not. The
// proto is repaired in place; nodes that a repair puts before it are appended to `added`.
void ImportNode(ImportState& state, Scope& scope, onnx::NodeProto& proto, const Place& place,
                NodeList& added);

}  // namespace onnxd
