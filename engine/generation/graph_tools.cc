#include "engine/generation/graph_tools.h"

#include <limits>
#include <numeric>

#include "engine/graph/evaluate.h"
#include "engine/graph/folding.h"
#include "engine/graph/subgraph.h"
#include "engine/ops/common/builtin_operators.h"
#include "engine/rewrite/graph_editor.h"

namespace onnxd {
namespace {

// Larger constants are left to Compile, which folds them within the load's budget.
constexpr int64_t kMaxFoldedBytes = 64 << 10;

// A branch of an If, and the values that the node passes to it.
struct Branch {
  const Graph& graph;
  std::span<const ValueId> inputs;
};

Branch BranchOf(const Node& node, bool condition) {
  const Subgraph& taken = *node.subgraphs[condition ? 0 : 1];
  const size_t first = 1 + (condition ? 0 : node.subgraphs[0]->captures);
  return {taken.graph, std::span(node.inputs).subspan(first, taken.captures)};
}

class Specializer {
 public:
  Specializer(Graph& graph, const RunControl& control)
      : graph_(graph), environment_{serial_, control} {}

  // `ids` gives the graph's value for each of those that `nodes` refer to. It is updated with the
  // results of the branches that are inlined.
  absl::Status Append(std::vector<Node> nodes, std::vector<ValueId>& ids) {
    const auto rename = [&ids](ValueId& id) { id = id == kNoValue ? id : ids[id]; };
    for (Node& node : nodes) {
      RETURN_IF_ERROR(environment_.control.Check());
      std::ranges::for_each(node.inputs, rename);
      if (IsOp(node, "If") && graph_.values[node.inputs[0]].constant.size() == 1) {
        RETURN_IF_ERROR(Inline(node, ids));
        continue;
      }
      std::ranges::for_each(node.outputs, rename);
      const NodeOperands operands(node, graph_.values);
      RETURN_IF_ERROR(AtNode(node, operands.info(), graph_.Infer(node)));
      ASSIGN_OR_RETURN(const bool folded, Fold(node, operands));
      if (!folded) graph_.nodes.push_back(std::move(node));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Inline(const Node& node, std::vector<ValueId>& outer_ids) {
    const Branch branch = BranchOf(node, graph_.values[node.inputs[0]].constant.IntAt(0) != 0);
    std::vector<ValueId> ids;
    for (const ValueInfo& info : branch.graph.values) ids.push_back(graph_.AddValue(info));
    for (size_t i = 0; i < branch.inputs.size(); ++i)
      ids[branch.graph.inputs[i]] = branch.inputs[i];
    RETURN_IF_ERROR(Append(branch.graph.nodes, ids));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kNoValue) outer_ids[node.outputs[i]] = ids[branch.graph.outputs[i]];
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Fold(const Node& node, const NodeOperands& operands) {
    if (operands.outputs_are_constant()) return true;
    if (node.op->folding() != Folding::kAtOnce || !operands.inputs_are_constant() ||
        !operands.outputs_are_static() || StaticBytes(operands.outputs) > kMaxFoldedBytes) {
      return false;
    }
    const absl::StatusOr<bool> folded = FoldOperands(*node.op, operands, environment_);
    RETURN_IF_ERROR(At(node.place, folded.status()));
    return *folded;
  }

  Graph& graph_;
  Serial serial_;
  RunEnvironment environment_;
};

}  // namespace

absl::Status Specialize(Graph& graph, const RunControl& control) {
  graph.RemoveUnused();
  std::vector<ValueId> ids(graph.values.size());
  std::iota(ids.begin(), ids.end(), 0);
  RETURN_IF_ERROR(Specializer(graph, control).Append(std::exchange(graph.nodes, {}), ids));
  for (ValueId& output : graph.outputs) output = ids[output];
  graph.RemoveUnused();
  return absl::OkStatus();
}

absl::StatusOr<ValueId> AppendNode(Graph& graph, Node node, ValueId output) {
  if (output == kNoValue) output = graph.AddValue();
  node.outputs = {output};
  const NodeOperands operands(node, graph.values);
  if (node.op == nullptr) {
    ASSIGN_OR_RETURN(node.op,
                     BuiltinOperators().Make("", node.op_type, node.attributes, operands.info()));
    node.version = std::numeric_limits<int>::max();
  }
  RETURN_IF_ERROR(AtNode(node, operands.info(), graph.Infer(node)));
  if (!operands.outputs_are_constant()) graph.nodes.push_back(std::move(node));
  return output;
}

absl::StatusOr<ValueId> AppendCast(Graph& graph, ValueId value, DType type,
                                   const std::string& place) {
  if (graph.values[value].dtype == type) return value;
  return AppendNode(graph, {.op_type = "Cast",
                            .place = place,
                            .inputs = {value},
                            .attributes = {{"to", static_cast<int64_t>(type)}}});
}

absl::StatusOr<ValueId> AddInts(Graph& graph, Dims values) {
  ASSIGN_OR_RETURN(const Tensor tensor, Tensor::Vector(values));
  return graph.AddConstant(tensor);
}

absl::Status EvaluateNode(const Node& node, std::span<Value> table,
                          const RunEnvironment& environment) {
  absl::InlinedVector<Value*, 6> operands;
  const auto add = [&](ValueId id) { operands.push_back(id == kNoValue ? nullptr : &table[id]); };
  std::ranges::for_each(node.inputs, add);
  std::ranges::for_each(node.outputs, add);
  const std::span<Value*> outputs = std::span(operands).last(node.outputs.size());
  if (node.subgraphs.empty()) {
    const std::span<const Value* const> inputs(operands.data(), node.inputs.size());
    return At(node.place, Evaluate(*node.op, inputs, outputs, environment));
  }
  if (!IsOp(node, "If") || operands[0]->tensor().size() != 1) {
    return Unsupported("%s runs a subgraph", node.place);
  }
  const Branch branch = BranchOf(node, operands[0]->tensor().IntAt(0) != 0);
  std::vector<Value> captured;
  for (const ValueId id : branch.inputs) captured.push_back(table[id]);
  ASSIGN_OR_RETURN(std::vector<Value> results, EvaluateGraph(branch.graph, captured, environment));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] != nullptr) *outputs[i] = std::move(results[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Value>> EvaluateGraph(const Graph& graph, std::span<const Value> inputs,
                                                 const RunEnvironment& environment) {
  std::vector<Value> table;
  table.reserve(graph.values.size());
  for (const ValueInfo& info : graph.values) table.emplace_back(info.constant);
  for (size_t i = 0; i < inputs.size(); ++i) table[graph.inputs[i]] = inputs[i];
  for (const Node& node : graph.nodes) RETURN_IF_ERROR(EvaluateNode(node, table, environment));
  std::vector<Value> outputs;
  for (const ValueId id : graph.outputs) outputs.push_back(table[id]);
  return outputs;
}

}  // namespace onnxd
