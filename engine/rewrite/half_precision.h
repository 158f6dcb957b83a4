// float16 and bfloat16 ("half") models run on the float32 kernels. The importer brackets each such
// node with implicit Cast nodes. This removes the pairs between nodes, so that activations stay in
// float32 and every rewrite rule applies to them.
#pragma once

#include <string>

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Makes an implicit Cast (one that is not in the model file) from value `from` into value `to`.
// Shape inference has not run on it yet.
absl::StatusOr<Node> MakeImplicitCast(Graph& graph, const OperatorRegistry& operators, ValueId from,
                                      DType type, ValueId to, const std::string& place);

// True for any cast from a half type to float32, implicit or not. It must have been inferred.
bool IsUpcast(const Graph& graph, const Node& node);

// A value is still rounded to its half type where the file casts to that type, where it leaves the
// graph or enters a subgraph, and where a small change could flip a result (see rounding.h).
// Subgraphs need their own call.
absl::Status KeepHalvesInFloat32(Graph& graph, const OperatorRegistry& operators);

}  // namespace onnxd
