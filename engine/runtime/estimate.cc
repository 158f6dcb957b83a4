#include "engine/runtime/estimate.h"

#include "engine/graph/folding.h"
#include "engine/graph/inference.h"

namespace onnxd {
namespace {

int64_t ActivationBytes(const ValueInfo* info) {
  return info->constant ? 0 : StaticBytes({&info, 1});
}

// Walks backwards, where a value comes alive at its last reader and dies at its writer.
double PeakBytes(const Graph& graph, std::span<const int64_t> bytes) {
  std::vector<bool> alive(bytes.size());
  double alive_bytes = 0;
  double peak_bytes = 0;
  const auto set_alive = [&](std::span<const ValueId> ids, bool state) {
    for (const ValueId id : ids) {
      if (id == kNoValue || alive[id] == state) continue;
      alive[id] = state;
      alive_bytes += static_cast<double>(bytes[id]) * (state ? 1 : -1);
    }
  };
  set_alive(graph.outputs, true);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    set_alive(node->inputs, true);
    peak_bytes = std::max(peak_bytes, alive_bytes);
    set_alive(node->outputs, false);
  }
  return peak_bytes;
}

}  // namespace

void EstimateCost(const Graph& graph, ModelSummary& summary) {
  std::vector<ValueInfo> inputs;
  std::vector<int64_t> bytes(graph.values.size());
  for (const ValueId id : graph.inputs) {
    for (int64_t& size : inputs.emplace_back(graph.values[id]).shape) {
      if (!IsKnown(size)) size = 1;
    }
    bytes[id] = ActivationBytes(&inputs.back());
  }
  double flops = 0;
  const auto count = [&](const Node& node, const NodeOperands& operands) {
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (operands.outputs[i]) bytes[node.outputs[i]] = ActivationBytes(operands.outputs[i]);
    }
    if (operands.all_are_static()) flops += node.op->Flops(operands.info());
    return absl::OkStatus();
  };
  if (!InferGraph(graph, inputs, count).ok()) return;
  summary.flops = flops;
  summary.activation_bytes = static_cast<int64_t>(std::min(PeakBytes(graph, bytes), 0x1p62));
}

}  // namespace onnxd
