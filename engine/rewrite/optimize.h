#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Applies the rewrites to one graph, but not to the subgraphs of its nodes. The graph's inputs and
// outputs keep their order, types and layouts. Afterwards the runtime folds what has become
// constant and binds constants. A rule that runs out of memory is skipped.
void Optimize(Graph& graph, const OperatorRegistry& operators);

}  // namespace onnxd
