#include "engine/import/nodes/node_emit.h"

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/setting_names.h"
#include "engine/base/text.h"
#include "engine/ops/common/builtin_operators.h"
#include "engine/rewrite/graph_editor.h"
#include "engine/rewrite/half_precision.h"

namespace onnxd {
namespace {

// A placeholder for a node whose input shapes are invalid, in a branch that is never taken.
// Exporters write such branches for the shapes that a model was not traced with.
class Unreachable final : public Operator {
 public:
  Unreachable(absl::Status error, std::vector<ValueInfo> outputs)
      : error_(std::move(error)), outputs_(std::move(outputs)) {}

  absl::Status Infer(InferContext& ctx) const override {
    for (int i = 0; i < ctx.num_outputs(); ++i) ctx.set_output(i, outputs_[i]);
    return absl::OkStatus();
  }
  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& /*run*/) { return error_; };
  }
  Folding folding() const override { return Folding::kNever; }

 private:
  absl::Status error_;
  std::vector<ValueInfo> outputs_;
};

Node MakeUnreachable(Graph& graph, const Node& node, const absl::Status& error) {
  std::vector<ValueInfo> outputs(node.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (node.outputs[i] == kNoValue) continue;
    ValueInfo& info = graph.values[node.outputs[i]];
    outputs[i] = info = ValueInfo::Unranked(info.dtype, info.kind);
  }
  return {.op_type = "Unreachable",
          .place = node.place,
          .outputs = node.outputs,
          .op = std::make_shared<Unreachable>(error, std::move(outputs))};
}

// True if the node has been replaced by constants.
absl::StatusOr<bool> InferAndFold(ImportState& state, Graph& graph, const Node& node) {
  RETURN_IF_ERROR(graph.Infer(node));
  const NodeOperands operands(node, graph.values);
  if (const int64_t bytes = StaticBytes(operands.outputs); bytes > MemoryBudget()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("its result needs ", HumanBytes(bytes), " of memory, but ",
                     SettingName(Setting::kMemoryBudget), " allows ", HumanBytes(MemoryBudget())));
  }
  if (operands.outputs_are_constant()) return true;
  if (node.op->folding() != Folding::kAtOnce || !operands.inputs_are_constant()) return false;
  if (const Tensor earlier = state.folded_weights.Find(graph, node)) {
    *operands.outputs[0] = ValueInfo::Holding(earlier);
    return true;
  }
  // Left unfolded, half-precision weights would be upcast and packed on every run.
  if (!IsUpcast(graph, node) && !state.folding.Grant(operands)) return false;
  Serial serial([&state] { return state.folding.control().Interrupted(); });
  ASSIGN_OR_RETURN(const bool folded,
                   FoldOperands(*node.op, operands, {serial, state.folding.control()}));
  if (folded) state.folded_weights.Remember(graph, node);
  return folded;
}

bool RanksWithinLimit(ImportState& state, const NodeOperands& operands, const Place& place) {
  return std::ranges::all_of(operands.outputs, [&](const ValueInfo* output) {
    return !output || CheckRank("its result", output->rank(), state.limits, place, state.log);
  });
}

// Some files store a table in a half type and cast it to float32 before a Gather. Gathering first
// lets the float32 copy be freed. False, with nothing emitted, for any other node.
bool EmitGatherBeforeUpcast(ImportState& state, GraphDraft& draft, const Node& node,
                            const Place& place) {
  Graph& graph = draft.graph;
  if (!IsOp(node, "Gather") || node.outputs[0] == kNoValue) return false;
  const Tensor table = state.folded_weights.SourceOfUpcast(graph.values[node.inputs[0]].constant);
  if (!table) return false;
  const ValueId gathered = graph.AddValue();
  Node gather = node;
  gather.inputs[0] = graph.AddConstant(table);
  gather.outputs[0] = gathered;
  EmitNode(state, draft, std::move(gather), place);
  EmitCast(state, draft, gathered, DType::kFloat32, node.outputs[0], place);
  return true;
}

}  // namespace

void EmitNode(ImportState& state, GraphDraft& draft, Node node, const Place& place) {
  if (EmitGatherBeforeUpcast(state, draft, node, place)) return;
  Graph& graph = draft.graph;
  const NodeOperands operands(node, graph.values);
  const auto is_invalid = [](const ValueInfo* info) { return info != nullptr && IsInvalid(*info); };
  if (std::ranges::any_of(operands.inputs, is_invalid)) return;

  const absl::StatusOr<bool> folded = InferAndFold(state, graph, node);
  if (folded.ok() && RanksWithinLimit(state, operands, place)) {
    if (!*folded) graph.nodes.push_back(std::move(node));
    return;
  }
  if (draft.unreachable && absl::IsInvalidArgument(folded.status())) {
    graph.nodes.push_back(MakeUnreachable(graph, node, folded.status()));
    return;
  }
  if (!folded.ok()) {
    const absl::Status& error = folded.status();
    state.log.Fail("node-inputs-invalid", place,
                   {error.code(), absl::StrCat(error.message(), DescribeInputs(operands.info()))});
    state.abandoned |= absl::IsDeadlineExceeded(error);
  }
  for (ValueInfo* output : operands.outputs) {
    if (output != nullptr) *output = ValueInfo();
  }
}

void EmitCast(ImportState& state, GraphDraft& draft, ValueId from, DType type, ValueId to,
              const Place& served) {
  absl::StatusOr<Node> cast =
      MakeImplicitCast(draft.graph, BuiltinOperators(), from, type, to, served.text);
  if (!cast.ok()) return state.log.Fail("attribute-invalid", served, cast.status());
  EmitNode(state, draft, *std::move(cast), served);
}

}  // namespace onnxd
