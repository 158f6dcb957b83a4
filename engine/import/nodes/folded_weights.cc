#include "engine/import/nodes/folded_weights.h"

#include "engine/rewrite/graph_editor.h"
#include "engine/rewrite/half_precision.h"
#include "engine/weights/shared_weights.h"

namespace onnxd {

std::optional<FoldedWeights::Key> FoldedWeights::KeyOf(const Graph& graph, const Node& node) {
  if (!IsOp(node, "Transpose") && !IsUpcast(graph, node)) return std::nullopt;
  const Tensor& input = graph.values[node.inputs[0]].constant;
  if (!input || input.byte_size() < kMinSharedBytes || node.outputs[0] == kNoValue) {
    return std::nullopt;
  }
  const auto* permutation = FindAttribute<std::vector<int64_t>>(node.attributes, "perm");
  return Key(input.data(), input.dtype(), input.shape(), graph.values[node.outputs[0]].dtype,
             permutation != nullptr ? *permutation : std::vector<int64_t>());
}

Tensor FoldedWeights::Find(const Graph& graph, const Node& node) const {
  const std::optional<Key> key = KeyOf(graph, node);
  const auto found = key ? entries_.find(*key) : entries_.end();
  return found != entries_.end() ? found->second.result : Tensor();
}

void FoldedWeights::Remember(const Graph& graph, const Node& node) {
  const std::optional<Key> key = KeyOf(graph, node);
  if (!key) return;
  const Tensor& input = graph.values[node.inputs[0]].constant;
  const Tensor& result = graph.values[node.outputs[0]].constant;
  entries_[*key] = {input, result};
  if (IsUpcast(graph, node)) upcast_sources_[result.data()] = input;
}

Tensor FoldedWeights::SourceOfUpcast(const Tensor& upcast) const {
  const auto found = upcast_sources_.find(upcast.data());
  // A view of the result, as from a Reshape or a Slice, has its address too.
  if (found == upcast_sources_.end() || upcast.dtype() != DType::kFloat32) return {};
  return found->second.View(upcast.shape());
}

}  // namespace onnxd
