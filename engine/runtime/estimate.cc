#include "engine/runtime/estimate.h"

#include "engine/graph/folding.h"

namespace onnxd {

void EstimateCost(const Graph& graph, ModelSummary& summary) {
  std::vector<ValueInfo> inputs;
  for (const ValueId id : graph.inputs) {
    for (int64_t& size : inputs.emplace_back(graph.values[id]).shape) {
      if (!IsKnown(size)) size = 1;
    }
  }
  absl::StatusOr<std::vector<ValueInfo>> infos = InferGraph(graph, inputs);
  if (!infos.ok()) return;

  // Walks backwards, where a value comes alive at its last reader and dies at its writer.
  std::vector<bool> alive(infos->size());
  double alive_bytes = 0;
  double peak_bytes = 0;
  const auto set_alive = [&](const std::vector<ValueId>& ids, bool state) {
    for (const ValueId id : ids) {
      if (id == kNoValue || alive[id] == state || (*infos)[id].constant) continue;
      const ValueInfo* const info = &(*infos)[id];
      alive[id] = state;
      alive_bytes += static_cast<double>(StaticBytes({&info, 1})) * (state ? 1 : -1);
    }
  };
  const auto is_static = [](const ValueInfo* info) { return !info || info->is_static(); };
  set_alive(graph.outputs, true);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    set_alive(node->inputs, true);
    peak_bytes = std::max(peak_bytes, alive_bytes);
    set_alive(node->outputs, false);
    const NodeOperands operands(*node, *infos);
    if (std::ranges::all_of(operands.inputs, is_static) &&
        std::ranges::all_of(operands.outputs, is_static)) {
      summary.flops += node->op->Flops(operands.info());
    }
  }
  summary.activation_bytes = static_cast<int64_t>(std::min(peak_bytes, 0x1p62));
}

}  // namespace onnxd
