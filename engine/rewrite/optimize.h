#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// What Winograd's larger weights may add to a model, beyond half the size of its constants.
inline constexpr int64_t kWinogradAllowance = int64_t{24} << 20;

// Applies the rewrites to one graph, but not to the subgraphs of its nodes. The graph's inputs and
// outputs keep their order, types and layouts. Afterwards the runtime folds what has become
// constant and binds constants. A rule that runs out of memory is skipped. All the graphs of a
// model share `winograd_budget`, which starts at kWinogradAllowance.
void Optimize(Graph& graph, const OperatorRegistry& operators, int64_t& winograd_budget);

}  // namespace onnxd
