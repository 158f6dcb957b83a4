// Repairs nodes that violate the specification, mostly because they were written for another opset
// than the one that their model imports.
#pragma once

#include "engine/import/nodes/node_order.h"
#include "engine/import/scope.h"

namespace onnx {
class OpSchema;
}

namespace onnxd {

// Brings the node into the form that `schema` gives it, wherever that has one sensible reading, and
// warns of each change: attributes that became inputs and the reverse, attributes that no longer
// exist and made no difference, int32 where int64 is due. Nodes that must run before it are
// appended to `added`.
void RepairNode(ImportState& state, Scope& scope, const onnx::OpSchema& schema,
                onnx::NodeProto& node, const Place& place, NodeList& added);

// Whether the scope imports an opset in which Cast has the form that AddCast writes.
bool CanAddCast(const Scope& scope);

// Appends a Cast of `input` whose output has a new name.
onnx::NodeProto& AddCast(ImportState& state, const std::string& input, DType type, NodeList& added);

}  // namespace onnxd
