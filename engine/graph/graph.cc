#include "engine/graph/graph.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/folding.h"

namespace onnxd {
namespace {

void NameSizes(ValueInfo& info, int64_t& next_symbol) {
  // The items of a sequence need not agree on a size that is unknown.
  if (!info.is_tensor()) return;
  for (int64_t& size : info.shape) {
    if (size == kUnknown) size = next_symbol--;
  }
}

template <typename Table>
bool AllConstant(const std::vector<ValueId>& ids, const Table& table) {
  return std::ranges::all_of(ids, [&](ValueId id) { return id == kNoValue || table[id].constant; });
}

}  // namespace

ValueId Graph::AddValue(ValueInfo info) {
  values.push_back(std::move(info));
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::AddConstant(const Tensor& tensor) { return AddValue(ValueInfo::Holding(tensor)); }

absl::Status Graph::Infer(const Node& node) {
  const NodeOperands operands(node, values);
  RETURN_IF_ERROR(InferOutputs(*node.op, operands.inputs, operands.outputs));
  for (ValueInfo* output : operands.outputs) {
    if (output != nullptr) NameUnknownSizes(*output);
  }
  return absl::OkStatus();
}

void Graph::NameUnknownSizes(ValueInfo& info) { NameSizes(info, next_symbol); }

bool Graph::HasConstantInputs(const Node& node) const { return AllConstant(node.inputs, values); }
bool Graph::HasConstantOutputs(const Node& node) const { return AllConstant(node.outputs, values); }

absl::StatusOr<bool> Graph::Fold(const Node& node, const RunEnvironment& environment) {
  return FoldOperands(*node.op, NodeOperands(node, values), environment);
}

void Graph::RemoveUnused() {
  std::vector<bool> needed(values.size());
  const auto need = [&needed](const std::vector<ValueId>& ids) {
    for (const ValueId id : ids) {
      if (id != kNoValue) needed[id] = true;
    }
  };
  need(outputs);
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const auto is_needed = [&](ValueId id) { return id != kNoValue && needed[id]; };
    if (std::ranges::any_of(node->outputs, is_needed)) {
      need(node->inputs);
    } else {
      node->op = nullptr;
    }
  }
  std::erase_if(nodes, [](const Node& node) { return node.op == nullptr; });
  for (size_t id = 0; id < values.size(); ++id) {
    if (!needed[id]) values[id].constant = Tensor();
  }
}

std::string DescribeInputs(const NodeInfo& operands) {
  constexpr int kMostShown = 8;
  const int count = operands.num_inputs();
  if (count == 0) return "";
  std::string text = count == 1 ? "; the input is " : "; the inputs are ";
  for (int i = 0; i < std::min(count, kMostShown); ++i) {
    if (i > 0) text += i + 1 == count ? " and " : ", ";
    text += operands.has_input(i) ? operands.input(i).ToString() : "none";
  }
  if (count > kMostShown) absl::StrAppend(&text, " and ", count - kMostShown, " more");
  return text;
}

absl::Status AtNode(const Node& node, const NodeInfo& operands, const absl::Status& fault) {
  if (fault.ok()) return fault;
  return At(node.place, {fault.code(), absl::StrCat(fault.message(), DescribeInputs(operands))});
}

absl::StatusOr<std::vector<ValueInfo>> InferGraph(const Graph& graph,
                                                  std::span<const ValueInfo> inputs) {
  std::vector<ValueInfo> infos(graph.values.begin(), graph.values.end());
  int64_t next_symbol = kUnknown - 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    infos[graph.inputs[i]] = inputs[i];
    for (const int64_t size : inputs[i].shape) next_symbol = std::min(next_symbol, size - 1);
    for (const ValueInfo::Element& element : inputs[i].elements.value_or(ValueInfo::Elements())) {
      if (!element.known) next_symbol = std::min(next_symbol, element.value - 1);
    }
  }
  Serial serial;
  const RunControl control;
  for (const Node& node : graph.nodes) {
    const NodeOperands operands(node, infos);
    RETURN_IF_ERROR(
        AtNode(node, operands.info(), InferOutputs(*node.op, operands.inputs, operands.outputs)));
    // Shape arithmetic is worked out, and nothing larger.
    const auto is_short = [](const ValueInfo* info) {
      return info == nullptr || (info->is_static() && info->size() <= ValueInfo::kMaxSizes);
    };
    if (node.op->folding() != Folding::kNever && AllConstant(node.inputs, infos) &&
        !AllConstant(node.outputs, infos) && std::ranges::all_of(operands.inputs, is_short) &&
        std::ranges::all_of(operands.outputs, is_short)) {
      RETURN_IF_ERROR(At(node.place, FoldOperands(*node.op, operands, {serial, control}).status()));
    }
    for (ValueInfo* output : operands.outputs) {
      if (output != nullptr) NameSizes(*output, next_symbol);
    }
  }
  return infos;
}

}  // namespace onnxd
