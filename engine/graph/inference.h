// Shape inference over a whole graph, for inputs other than those that it was imported with.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// Called for each node after it is inferred. The operands are valid only during the call. An error
// stops the inference.
using NodeVisitor = std::function<absl::Status(const Node&, const NodeOperands&)>;

// Gives the infos of the graph's outputs. Sizes that remain unknown get symbols below every one in
// `inputs`. The graph is not changed.
absl::StatusOr<std::vector<ValueInfo>> InferGraph(const Graph& graph,
                                                  std::span<const ValueInfo> inputs,
                                                  const NodeVisitor& visit = nullptr);

}  // namespace onnxd
