// How findings name each part of a model.
#pragma once

#include <onnx/onnx_pb.h>

#include <string_view>

#include "engine/import/finding_log.h"
#include "engine/import/nodes/opsets.h"

namespace onnxd {

// An entry of a graph's "input", "output", "value_info", "initializer" or "sparse_initializer".
Place ValuePlace(const Place& graph, std::string_view field, std::string_view name, int index);
Place FunctionPlace(const onnx::FunctionProto& function, int index);
Place NodePlace(const Place& owner, const onnx::NodeProto& node, int index, const Opsets& opsets);
Place AttributePlace(const Place& node_place, const onnx::NodeProto& node, int index);
// The place of the subgraph in an attribute. If the text for the enclosing nodes is long, the
// outermost ones are left out.
Place SubgraphPlace(const Place& node_place, const onnx::NodeProto& node, int index);

}  // namespace onnxd
