// What is known of a graph's values when its inputs are other than those it was imported with.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// Sees each node once it is inferred. The operands end with the call, and a fault ends the walk.
using NodeVisitor = std::function<absl::Status(const Node&, const NodeOperands&)>;

// Gives the infos of the graph's outputs. Sizes that remain unknown get symbols below every one in
// `inputs`. The graph is not changed.
absl::StatusOr<std::vector<ValueInfo>> InferGraph(const Graph& graph,
                                                  std::span<const ValueInfo> inputs,
                                                  const NodeVisitor& visit = nullptr);

}  // namespace onnxd
