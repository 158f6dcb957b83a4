#include "engine/runtime/plan.h"

#include "engine/graph/evaluate.h"
#include "engine/graph/folding.h"
#include "engine/runtime/arena_layout.h"

namespace onnxd {
namespace {

// Values that follow from the shapes alone, such as position ids and masks, are computed once and
// kept in the plan up to this many bytes. Shape arithmetic is always folded.
constexpr int64_t kFoldedBytesPerPlan = 1 << 20;

bool WorthFolding(const Node& node, const NodeOperands& operands, int64_t& budget) {
  if (node.op->folding() == Folding::kNever || !operands.inputs_are_constant()) return false;
  // Where only the kernel can tell the outputs' sizes, the inputs' sizes serve as the estimate.
  const int64_t bytes =
      operands.outputs_are_static() ? StaticBytes(operands.outputs) : StaticBytes(operands.inputs);
  if (bytes <= ValueInfo::kMaxSizes * ElementSize(DType::kInt64)) return true;
  if (bytes > budget) return false;
  budget -= bytes;
  return true;
}

// The nodes that the plan's outputs depend on, in order. The others are not even inferred: a
// request need not give them shapes that they can take.
std::vector<const Node*> NodesBehindOutputs(const Graph& graph, const Plan& plan) {
  std::vector<bool> needed(plan.infos.size());
  const auto need = [&needed](ValueId id) {
    if (id != kNoValue) needed[id] = true;
  };
  const auto is_needed = [&needed](ValueId id) { return id != kNoValue && needed[id]; };
  std::ranges::for_each(plan.outputs, need);
  std::vector<const Node*> nodes;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    std::ranges::for_each(node->inputs, need);
    nodes.push_back(&*node);
  }
  std::ranges::reverse(nodes);
  return nodes;
}

absl::Status InferValues(const Graph& graph, const RunEnvironment& environment, Plan& plan) {
  int64_t budget = kFoldedBytesPerPlan;
  for (const Node* node : NodesBehindOutputs(graph, plan)) {
    RETURN_IF_ERROR(environment.control.Check());
    const NodeOperands operands(*node, plan.infos);
    RETURN_IF_ERROR(
        AtNode(*node, operands.info(), InferOutputs(*node->op, operands.inputs, operands.outputs)));
    if (!operands.outputs_are_constant() && WorthFolding(*node, operands, budget)) {
      RETURN_IF_ERROR(At(node->place, FoldOperands(*node->op, operands, environment).status()));
      plan.folded_bytes += StaticBytes(operands.outputs);
    }
  }
  return absl::OkStatus();
}

// Keeps the nodes that compute something needed and not yet known, and says where values live.
void ChooseSteps(const Graph& graph, Plan& plan) {
  const auto need = [&plan](ValueId id) {
    if (id == kNoValue || plan.storage[id] != Storage::kAbsent) return;
    plan.storage[id] = plan.infos[id].constant ? Storage::kConstant : Storage::kHeap;
    plan.constants[id] = plan.infos[id].constant;
  };
  std::ranges::for_each(plan.outputs, need);
  std::vector<const Node*> nodes;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto awaited = [&](ValueId id) {
      return id != kNoValue && plan.storage[id] == Storage::kHeap;
    };
    if (std::ranges::none_of(node->outputs, awaited)) continue;
    std::ranges::for_each(node->inputs, need);
    nodes.push_back(&*node);
  }

  std::vector<bool> computed(plan.infos.size());
  for (const ValueId id : graph.inputs) computed[id] = true;
  plan.steps.resize(nodes.size());
  for (Step& step : plan.steps) {
    step.node = nodes.back();
    nodes.pop_back();
    for (const ValueId id : step.node->outputs) {
      if (id == kNoValue) continue;
      computed[id] = true;
      plan.storage[id] = Storage::kHeap;
    }
  }
  for (size_t id = 0; id < computed.size(); ++id) {
    if (plan.storage[id] == Storage::kHeap && !computed[id]) plan.storage[id] = Storage::kAbsent;
  }
}

void PrepareStep(Step& step, Plan& plan, int workers) {
  const NodeOperands operands(*step.node, plan.infos);
  step.deferred = !operands.all_are_static();
  if (step.deferred || HasNothingToCompute(operands.info())) return;
  step.kernel = step.node->op->Prepare(PrepareContext(operands.info(), workers));
}

void AssignPhases(std::span<const TokenMatMul> shared, Plan& plan) {
  plan.shared_rows.resize(shared.size());
  size_t next = 0;
  for (Step& step : plan.steps) {
    // The nodes are elements of one vector, so their addresses give their order.
    while (next < shared.size() && shared[next].node < step.node) ++next;
    const bool is_shared = next < shared.size() && shared[next].node == step.node;
    step.phase = static_cast<int>(2 * next) + (is_shared ? 1 : 0);
    if (is_shared && step.kernel.run) {
      plan.shared_rows[next] = shared[next].Rows(NodeOperands(*step.node, plan.infos).info());
    }
  }
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const Graph& graph, std::span<const Value> inputs,
                              std::span<const bool> wanted, std::span<const TokenMatMul> shared,
                              const RunEnvironment& environment) {
  Plan plan;
  plan.infos.assign(graph.values.begin(), graph.values.end());
  plan.storage.resize(plan.infos.size());
  plan.constants.resize(plan.infos.size());
  plan.offsets.resize(plan.infos.size());
  plan.outputs = graph.outputs;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) plan.outputs[i] = kNoValue;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    ValueInfo& info = plan.infos[graph.inputs[i]];
    if (info.is_tensor()) {
      info = ValueInfo::Of(info.dtype, inputs[i].tensor().shape());
    } else {
      for (int64_t& size : info.shape) size = std::max(size, kUnknown);
    }
  }
  RETURN_IF_ERROR(InferValues(graph, environment, plan));
  ChooseSteps(graph, plan);
  for (Step& step : plan.steps) PrepareStep(step, plan, environment.parallel.workers());
  AssignPhases(shared, plan);
  LayOutArena(plan, shared);
  return plan;
}

}  // namespace onnxd
