#include "engine/graph/graph.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/graph/evaluate.h"

namespace onnxd {
namespace {

bool AllConstant(std::span<const ValueInfo* const> infos) {
  return std::ranges::all_of(infos, [](const ValueInfo* info) { return !info || info->constant; });
}

bool AllStatic(std::span<const ValueInfo* const> infos) {
  return std::ranges::all_of(infos,
                             [](const ValueInfo* info) { return !info || info->is_static(); });
}

bool HasNeededOutput(const Node& node, const std::vector<bool>& needed) {
  return std::ranges::any_of(node.outputs,
                             [&](ValueId id) { return id != kNoValue && needed[id]; });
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
    if (output != nullptr) NameUnknownSizes(*output, next_symbol);
  }
  return absl::OkStatus();
}

std::vector<int32_t> Graph::CountReaders() const {
  std::vector<int32_t> counts(values.size());
  for (const ValueId id : outputs) ++counts[id];
  for (const Node& node : nodes) {
    for (const ValueId id : node.inputs) {
      if (id != kNoValue) ++counts[id];
    }
  }
  return counts;
}

std::vector<bool> Graph::NeededValues() const {
  std::vector<bool> needed(values.size());
  for (const ValueId id : outputs) needed[id] = true;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!HasNeededOutput(*node, needed)) continue;
    for (const ValueId id : node->inputs) {
      if (id != kNoValue) needed[id] = true;
    }
  }
  return needed;
}

void Graph::RemoveUnused() {
  const std::vector<bool> needed = NeededValues();
  std::erase_if(nodes, [&needed](const Node& node) { return !HasNeededOutput(node, needed); });
  for (size_t id = 0; id < values.size(); ++id) {
    if (!needed[id]) values[id].constant = Tensor();
  }
}

bool NodeOperands::inputs_are_constant() const { return AllConstant(inputs); }
bool NodeOperands::outputs_are_constant() const { return AllConstant(outputs); }
bool NodeOperands::outputs_are_static() const { return AllStatic(outputs); }
bool NodeOperands::all_are_static() const { return AllStatic(inputs) && AllStatic(outputs); }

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

void NameUnknownSizes(ValueInfo& info, int64_t& next_symbol) {
  // The items of a sequence need not agree on a size that is unknown.
  if (!info.is_tensor()) return;
  for (int64_t& size : info.shape) {
    if (size == kUnknown) size = next_symbol--;
  }
}

bool ShapesContradict(const ValueInfo& a, const ValueInfo& b) {
  return a.has_rank && b.has_rank &&
         !std::ranges::equal(a.shape, b.shape, std::not_fn(SurelyDiffer));
}

}  // namespace onnxd
