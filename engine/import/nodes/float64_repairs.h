// Repairs for float64 exports of scikit-learn models. The operators of ai.onnx.ml give float32
// whatever they are given, and the converters forget that: they declare float64 outputs, mix both
// types in one node, and feed float64 to ZipMap.
#pragma once

#include "engine/import/nodes/node_order.h"
#include "engine/import/scope.h"

namespace onnx {
class OpSchema;
}

namespace onnxd {

// Whether the repairs apply: the model uses ai.onnx.ml, or has float64 inputs and no float32 ones.
// In any other model, nothing says which of the two types was meant.
bool AllowsFloat64Repairs(const onnx::GraphProto& graph);

// Casts float32 operands that must match a float64 one, and ZipMap's float64 scores, with a
// warning. The Cast nodes are appended to `added`.
void RepairFloat64Operands(ImportState& state, Scope& scope, const onnx::OpSchema& schema,
                           onnx::NodeProto& node, const Place& place, NodeList& added);

// For a node that has been imported: where it gives a model output in the other float type than the
// declared one, renames its result, warns, and returns a Cast to the declared name and type.
NodeList RepairFloat64Outputs(ImportState& state, Scope& scope, onnx::NodeProto& node,
                              const Place& graph_place);

}  // namespace onnxd
