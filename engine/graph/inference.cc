#include "engine/graph/inference.h"

#include <algorithm>
#include <deque>

#include "engine/graph/evaluate.h"
#include "engine/graph/folding.h"

namespace onnxd {
namespace {

// Holds a value's new info only until its last reader, so that the walk stays in the cache however
// large the graph is. Constants are read in place.
class LiveInfos {
 public:
  explicit LiveInfos(const Graph& graph)
      : graph_(graph), readers_left_(graph.CountReaders()), live_(graph.values.size()) {}

  const ValueInfo& Find(ValueId id) const { return live_[id] ? *live_[id] : graph_.values[id]; }

  ValueInfo& Add(ValueId id) {
    if (spare_.empty()) spare_.push_back(&infos_.emplace_back());
    live_[id] = spare_.back();
    spare_.pop_back();
    return *live_[id];
  }

  NodeOperands Enter(const Node& node) {
    NodeOperands operands;
    for (const ValueId id : node.inputs)
      operands.inputs.push_back(id == kNoValue ? nullptr : &Find(id));
    for (const ValueId id : node.outputs)
      operands.outputs.push_back(id == kNoValue ? nullptr : &Add(id));
    return operands;
  }

  void Leave(const Node& node) {
    for (const ValueId id : node.inputs) {
      if (id != kNoValue && --readers_left_[id] == 0 && live_[id]) spare_.push_back(live_[id]);
    }
  }

 private:
  const Graph& graph_;
  std::vector<int32_t> readers_left_;
  std::vector<ValueInfo*> live_;
  std::deque<ValueInfo> infos_;
  std::vector<ValueInfo*> spare_;
};

int64_t FirstFreeSymbol(std::span<const ValueInfo> infos) {
  int64_t lowest = kUnknown;
  for (const ValueInfo& info : infos) {
    for (const int64_t size : info.shape) lowest = std::min(lowest, size);
    if (!info.elements) continue;
    for (const ValueInfo::Element& element : *info.elements) {
      if (!element.known) lowest = std::min(lowest, element.value);
    }
  }
  return lowest - 1;
}

// Only shape arithmetic is evaluated; larger tensors are not.
bool WorthFolding(const Node& node, const NodeOperands& operands) {
  const auto is_short = [](const ValueInfo* info) {
    return info == nullptr || info->size() <= ValueInfo::kMaxSizes;
  };
  return operands.inputs_are_constant() && !operands.outputs_are_constant() &&
         operands.outputs_are_static() && node.op->folding() != Folding::kNever &&
         std::ranges::all_of(operands.inputs, is_short) &&
         std::ranges::all_of(operands.outputs, is_short);
}

}  // namespace

absl::StatusOr<std::vector<ValueInfo>> InferGraph(const Graph& graph,
                                                  std::span<const ValueInfo> inputs,
                                                  const NodeVisitor& visit) {
  LiveInfos infos(graph);
  for (size_t i = 0; i < inputs.size(); ++i) infos.Add(graph.inputs[i]) = inputs[i];
  int64_t next_symbol = FirstFreeSymbol(inputs);
  Serial serial;
  const RunControl control;
  for (const Node& node : graph.nodes) {
    const NodeOperands operands = infos.Enter(node);
    RETURN_IF_ERROR(
        AtNode(node, operands.info(), InferOutputs(*node.op, operands.inputs, operands.outputs)));
    if (WorthFolding(node, operands)) {
      RETURN_IF_ERROR(At(node.place, FoldOperands(*node.op, operands, {serial, control}).status()));
    }
    for (ValueInfo* output : operands.outputs) {
      if (output != nullptr) NameUnknownSizes(*output, next_symbol);
    }
    if (visit) RETURN_IF_ERROR(visit(node, operands));
    infos.Leave(node);
  }
  std::vector<ValueInfo> outputs;
  outputs.reserve(graph.outputs.size());
  for (const ValueId id : graph.outputs) outputs.push_back(infos.Find(id));
  return outputs;
}

}  // namespace onnxd
