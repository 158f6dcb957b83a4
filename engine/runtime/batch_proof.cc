#include "engine/runtime/batch_proof.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "engine/base/text.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/inference.h"
#include "engine/runtime/batch_dependence.h"

namespace onnxd {
namespace {

using Kind = BatchDependence::Kind;

constexpr int64_t kBatch = kUnknown - 1;

template <typename... Args>
absl::Status Obstacle(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

bool HasInputOfKind(const ProofStep& step, Kind kind) {
  return std::ranges::count(step.inputs, kind, &BatchDependence::kind) > 0;
}

// The inputs with one shared symbol on their first axes. Every other dynamic dimension gets a
// symbol of its own, even if the file gives two the same name, since requests need not honour the
// names.
absl::StatusOr<std::vector<ValueInfo>> BatchedInputs(const Graph& graph,
                                                     std::span<const ValueSpec> specs) {
  std::vector<ValueInfo> inputs;
  int64_t next_symbol = kBatch - 1;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    ValueInfo& info = inputs.emplace_back(graph.values[graph.inputs[i]]);
    const std::string name = Quoted(specs[i].name);
    if (!info.is_tensor()) return Obstacle("input %s is not a plain tensor", name);
    if (!info.has_rank) return Obstacle("input %s declares no shape", name);
    if (info.rank() == 0) return Obstacle("input %s is a scalar, so it has no rows", name);
    if (IsKnown(info.dim(0))) {
      return Obstacle("input %s has the fixed size %d on its first axis", name, info.dim(0));
    }
    for (int64_t& size : info.shape) size = IsKnown(size) ? size : next_symbol--;
    info.shape[0] = kBatch;
  }
  return inputs;
}

// A bit for each element of an output that may depend on the batch size. Infer runs again, with the
// input elements that depend on it made unknown, and a symbol for each other dynamic one. Elements
// that Infer still resolves do not depend on the batch size.
uint64_t VaryingElements(const ProofStep& step, int output) {
  std::vector<ValueInfo> infos(step.inputs.size() + step.node.outputs.size());
  std::vector<const ValueInfo*> inputs(step.inputs.size());
  std::vector<ValueInfo*> outputs;
  int64_t next_symbol = kBatch;
  for (int i = 0; i < step.info.num_inputs(); ++i) {
    if (!step.info.has_input(i)) continue;
    const BatchDependence& state = step.inputs[i];
    ValueInfo& info = infos[i] = step.info.input(i);
    inputs[i] = &info;
    if (state.kind == Kind::kBatched) info.shape[state.axis] = kUnknown;
    if (!info.constant) info.elements = info.Sizes();
    for (size_t e = 0; info.elements && e < info.elements->size(); ++e) {
      const bool varies = state.kind == Kind::kShapeValue && (state.varying >> e & 1) != 0;
      ValueInfo::Element& element = (*info.elements)[e];
      if (!element.known) element.value = varies ? kUnknown : next_symbol--;
    }
  }
  for (size_t i = inputs.size(); i < infos.size(); ++i) outputs.push_back(&infos[i]);
  const std::optional<ValueInfo::Elements> real = step.info.output(output).Sizes();
  if (!real || !InferOutputs(*step.node.op, inputs, outputs).ok()) return ~uint64_t{0};
  const std::optional<ValueInfo::Elements> probed = outputs[output]->Sizes();
  uint64_t varying = 0;
  for (size_t e = 0; e < real->size(); ++e) {
    const bool resolved = probed && probed->size() == real->size() &&
                          ((*probed)[e].known || (*probed)[e].value != kUnknown);
    if (!(*real)[e].known && !resolved) varying |= uint64_t{1} << e;
  }
  return varying;
}

absl::StatusOr<BatchDependence> FollowSizes(const ProofStep& step, int output) {
  if (!step.info.output(output).is_static()) {
    return Obstacle("%s makes a shape that depends on the number of rows", step.node.place);
  }
  const uint64_t varying = VaryingElements(step, output);
  return varying == 0 ? BatchDependence{}
                      : BatchDependence{.kind = Kind::kShapeValue, .varying = varying};
}

// Whether the output's size on `axis` is the same for every batch. If the samples end up on such an
// axis, the node works for only one batch size, as when the batch axis is squeezed away.
bool HasFixedSize(const ProofStep& step, const ValueInfo& result, int axis) {
  for (int i = 0; i < step.info.num_inputs(); ++i) {
    for (int own = 0; step.info.has_input(i) && own < step.info.input(i).rank(); ++own) {
      if (own != step.inputs[i].axis && step.info.input(i).dim(own) == result.dim(axis))
        return true;
    }
  }
  if (!step.Is("Reshape") || !step.info.has_input(1)) return false;
  const std::optional<ValueInfo::Elements> target = step.info.input(1).Sizes();
  return step.inputs[1].kind == Kind::kBatchInvariant && !(target && (*target)[axis].known);
}

absl::StatusOr<BatchDependence> FollowBatchAxis(const ProofStep& step, int output) {
  const std::string& place = step.node.place;
  const std::optional<int> shape_operand = step.node.op->ShapeOperand();
  const auto is_ranked = [](const ValueInfo& info) { return info.is_tensor() && info.has_rank; };
  bool ranked = is_ranked(step.info.output(output));
  std::vector<int> axes;
  for (int i = 0; i < step.info.num_inputs(); ++i) {
    if (step.inputs[i].kind == Kind::kShapeValue && i != shape_operand) {
      return Obstacle("%s computes with the number of rows", place);
    }
    ranked = ranked && (!step.info.has_input(i) || is_ranked(step.info.input(i)));
    axes.push_back(step.inputs[i].axis);
  }
  if (!ranked) return Obstacle("%s has an operand that is not a tensor of known rank", place);

  const ValueInfo& result = step.info.output(output);
  const int axis =
      step.node.op->BatchAxis(BatchContext(step.info, axes, kBatch), output).value_or(-1);
  if (axis < 0 || axis >= result.rank() || IsKnown(result.dim(axis))) {
    return Obstacle("%s may mix the rows of a batch", place);
  }
  if (HasFixedSize(step, result, axis)) {
    return Obstacle("%s fits only one number of rows", place);
  }
  if (shape_operand && step.info.has_input(*shape_operand) &&
      step.inputs[*shape_operand].kind == Kind::kShapeValue) {
    const uint64_t varying = step.inputs[*shape_operand].varying;
    const int64_t element = axis - result.rank() + step.info.input(*shape_operand).size();
    if (!std::has_single_bit(varying) || std::countr_zero(varying) != element) {
      return Obstacle("%s puts the number of rows on another axis than the rows", place);
    }
  }
  BatchDependence state{.kind = Kind::kBatched, .axis = axis};
  if (const auto numbered =
          std::ranges::find_if(step.inputs, &BatchDependence::holds_sample_indices);
      numbered != step.inputs.end()) {
    state.pattern = BatchDependence::IndexPattern::kUntracked;
    state.origin = numbered->origin;
  }
  return state;
}

absl::StatusOr<BatchDependence> Follow(const ProofStep& step, int output) {
  if (step.node.op->folding() == Folding::kNever) {
    return Obstacle("%s %s", step.node.place,
                    step.node.subgraphs.empty() ? "draws random numbers" : "runs a subgraph");
  }
  if (step.info.output(output).constant) return BatchDependence{};
  if (const std::optional<BatchDependence> found = FollowSampleLookup(step)) return *found;

  BatchDependence state;
  const std::optional<int> shape_operand = step.node.op->ShapeOperand();
  const bool shaped_by_batch = shape_operand && step.info.has_input(*shape_operand) &&
                               step.inputs[*shape_operand].kind == Kind::kShapeValue;
  const bool reads_shape = step.Is("Shape") || step.Is("Size");
  if ((HasInputOfKind(step, Kind::kBatched) && !reads_shape) || shaped_by_batch) {
    ASSIGN_OR_RETURN(state, FollowBatchAxis(step, output));
  } else if (HasInputOfKind(step, Kind::kBatched) || HasInputOfKind(step, Kind::kShapeValue)) {
    return FollowSizes(step, output);
  }
  if (output == 0) PropagateIndexPattern(step, state);
  return state;
}

absl::Status CheckOutput(const BatchDependence& state, const std::string& name) {
  if (state.kind != Kind::kBatched) return Obstacle("output %s has no rows", Quoted(name));
  if (state.holds_sample_indices()) {
    return Obstacle("%s numbers the rows, and output %s depends on those numbers",
                    state.origin->place, Quoted(name));
  }
  if (state.axis == 0) return absl::OkStatus();
  return Obstacle("output %s has its rows on axis %d, not on the first", Quoted(name), state.axis);
}

absl::Status Prove(const Graph& graph, std::span<const ValueSpec> input_specs,
                   std::span<const ValueSpec> output_specs) {
  if (graph.inputs.empty()) return Obstacle("the model has no inputs");
  ASSIGN_OR_RETURN(const std::vector<ValueInfo> inputs, BatchedInputs(graph, input_specs));
  const std::vector<bool> needed = graph.NeededValues();
  std::vector<BatchDependence> states(graph.values.size());
  for (const ValueId id : graph.inputs)
    states[id] = {.kind = Kind::kBatched, .axis = 0, .block = 1};

  std::vector<BatchDependence> operand_states;
  const auto follow = [&](const Node& node, const NodeOperands& operands) -> absl::Status {
    operand_states.clear();
    for (const ValueId id : node.inputs) {
      operand_states.push_back(id == kNoValue ? BatchDependence{} : states[id]);
    }
    const NodeInfo info = operands.info();
    const ProofStep step{node, info, operand_states, kBatch};

    for (int i = 0; i < info.num_outputs(); ++i) {
      if (!info.has_output(i) || !needed[node.outputs[i]]) continue;
      ASSIGN_OR_RETURN(states[node.outputs[i]], Follow(step, i));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(InferGraph(graph, inputs, follow).status());
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    RETURN_IF_ERROR(CheckOutput(states[graph.outputs[i]], output_specs[i].name));
  }
  return absl::OkStatus();
}

}  // namespace

Batching ProveSamplesIndependent(const Graph& graph, std::span<const ValueSpec> inputs,
                                 std::span<const ValueSpec> outputs) {
  const absl::Status proof = Prove(graph, inputs, outputs);
  return {.rows_independent = proof.ok(), .obstacle = std::string(proof.message())};
}

}  // namespace onnxd
