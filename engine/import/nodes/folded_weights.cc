#include "engine/import/nodes/folded_weights.h"

#include "engine/rewrite/graph_editor.h"
#include "engine/rewrite/half_precision.h"
#include "engine/weights/shared_weights.h"

namespace onnxd {

Tensor* FoldedWeights::ResultOf(const Graph& graph, const Node& node) {
  if (!IsOp(node, "Transpose") && !IsUpcast(graph, node)) return nullptr;
  const Tensor& input = graph.values[node.inputs[0]].constant;
  if (!input || input.byte_size() < kMinSharedBytes || node.outputs[0] == kNoValue) return nullptr;
  const auto* permutation = FindAttribute<std::vector<int64_t>>(node.attributes, "perm");
  Entry& entry =
      entries_[{input.data(), input.dtype(), input.shape(), graph.values[node.outputs[0]].dtype,
                permutation != nullptr ? *permutation : std::vector<int64_t>()}];
  entry.input = input;
  return &entry.result;
}

}  // namespace onnxd
