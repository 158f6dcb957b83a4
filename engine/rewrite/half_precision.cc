#include "engine/rewrite/half_precision.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/graph/evaluate.h"
#include "engine/rewrite/graph_editor.h"
#include "engine/rewrite/rounding.h"

namespace onnxd {
namespace {

constexpr DTypeSet kHalfTypes = {DType::kFloat16, DType::kBFloat16};
// The attribute that marks an implicit Cast. The importer drops any attribute in a file whose name
// starts with two underscores.
constexpr std::string_view kImplicit = "__implicit";
// A larger table stays in its half type, and only what is gathered from it is upcast.
constexpr int64_t kMaxUpcastTableBytes = 1 << 20;

bool IsHalfValue(const Graph& graph, ValueId id) {
  return id != kNoValue && graph.values[id].is_tensor() &&
         kHalfTypes.contains(graph.values[id].dtype);
}

bool IsImplicitDowncast(const Graph& graph, const Node& node) {
  return IsCast(node) && IsHalfValue(graph, node.outputs[0]) &&
         FindAttribute<int64_t>(node.attributes, kImplicit) != nullptr;
}

bool MovesHalves(const Graph& graph, const Node& node) {
  return OnlyMovesElements(node) &&
         std::ranges::any_of(node.outputs, [&](ValueId id) { return IsHalfValue(graph, id); });
}

// True if the node takes a part of an input that would be costly to upcast as a whole.
bool SelectsFromLargeInput(const Graph& graph, const Node& node) {
  const auto is = [&](std::string_view type) { return IsOp(node, type); };
  if (!is("Gather") && !is("GatherElements") && !is("GatherND") && !is("Slice") && !is("Compress"))
    return false;
  const Tensor& table = graph.values[node.inputs[0]].constant;
  return !table || table.byte_size() > kMaxUpcastTableBytes;
}

// Maps each replaced value to its replacement, for a pass that visits the nodes in order.
class Replacements {
 public:
  explicit Replacements(const Graph& graph) : ids_(graph.values.size()) {
    std::iota(ids_.begin(), ids_.end(), 0);
  }

  void Add(ValueId old_value, ValueId new_value) { ids_[old_value] = new_value; }
  void Apply(std::span<ValueId> ids) const {
    for (ValueId& id : ids) {
      if (id != kNoValue) id = ids_[id];
    }
  }

 private:
  std::vector<ValueId> ids_;
};

// Exporters cast a half value to its own type, directly or by way of float32. In the file's types
// that changes nothing, so it is not a request to round.
void SkipIdentityCasts(Graph& graph) {
  Replacements replacements(graph);
  std::vector<ValueId> upcast_from(graph.values.size(), kNoValue);
  for (Node& node : graph.nodes) {
    replacements.Apply(node.inputs);
    if (!IsCast(node) || node.outputs[0] == kNoValue) continue;
    const ValueId input = node.inputs[0];
    const ValueId output = node.outputs[0];
    if (IsUpcast(graph, node)) upcast_from[output] = input;
    const ValueId source = upcast_from[input] != kNoValue ? upcast_from[input] : input;
    if (IsHalfValue(graph, output) && graph.values[source].dtype == graph.values[output].dtype) {
      replacements.Add(output, source);
    }
  }
  replacements.Apply(graph.outputs);
  graph.RemoveUnused();
}

// Rebuilds the list of nodes. Every half value keeps a node that computes it, and gains a float32
// twin where that helps. Readers move to the twin, and the casts that nothing then reads are
// dropped.
class Float32Twins {
 public:
  Float32Twins(Graph& graph, const OperatorRegistry& operators)
      : graph_(graph),
        operators_(operators),
        rounded_(FindValuesToRound(graph)),
        halves_(graph.values.size()),
        replacements_(graph) {}

  absl::Status Run() {
    FindWhatReadersWant();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      replacements_.Apply(node.inputs);
      RETURN_IF_ERROR(Add(std::move(node)));
    }
    replacements_.Apply(graph_.outputs);
    graph_.RemoveUnused();
    return absl::OkStatus();
  }

 private:
  struct HalfValue {
    // Whether some reader, maybe past nodes that move elements, computes on it in float32.
    bool wanted_in_float32 = false;
    bool is_graph_output = false;
    ValueId twin = kNoValue;
    // Whether the twin comes first, and the half value is cast from it.
    bool computed_in_float32 = false;
  };

  bool AnyHalf(const ValueIds& ids, bool HalfValue::* property) const {
    return std::ranges::any_of(
        ids, [&](ValueId id) { return IsHalfValue(graph_, id) && halves_[id].*property; });
  }

  bool PassesUpcastToInputs(const Node& node) const {
    return AnyHalf(node.outputs, &HalfValue::wanted_in_float32) &&
           !SelectsFromLargeInput(graph_, node);
  }

  void FindWhatReadersWant() {
    for (const ValueId id : graph_.outputs) halves_[id].is_graph_output = true;
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (!IsUpcast(graph_, *node) && !(MovesHalves(graph_, *node) && PassesUpcastToInputs(*node)))
        continue;
      for (const ValueId id : node->inputs) {
        if (id != kNoValue) halves_[id].wanted_in_float32 = true;
      }
    }
  }

  bool ShouldMoveInFloat32(const Node& node) const {
    // A key-value cache comes in and goes out in its half type. In float32 it would be cast twice.
    const auto is_stored_as_half = [&](ValueId id) {
      return IsHalfValue(graph_, id) && !halves_[id].computed_in_float32 &&
             !graph_.values[id].constant;
    };
    if (AnyHalf(node.outputs, &HalfValue::is_graph_output) &&
        std::ranges::any_of(node.inputs, is_stored_as_half)) {
      return false;
    }
    return AnyHalf(node.inputs, &HalfValue::computed_in_float32) || PassesUpcastToInputs(node);
  }

  absl::Status Add(Node node) {
    if (MovesHalves(graph_, node) && ShouldMoveInFloat32(node)) {
      return MoveInFloat32(std::move(node));
    }
    if (IsImplicitDowncast(graph_, node) && !rounded_[node.outputs[0]]) {
      NoteComputedInFloat32(node.outputs[0], node.inputs[0]);
    } else if (IsUpcast(graph_, node)) {
      ValueId& twin = halves_[node.inputs[0]].twin;
      if (twin == kNoValue) twin = node.outputs[0];
      replacements_.Add(node.outputs[0], twin);
    } else if ((IsOp(node, "Shape") || IsOp(node, "Size")) &&
               AnyHalf(node.inputs, &HalfValue::computed_in_float32)) {
      node.inputs[0] = halves_[node.inputs[0]].twin;
    }
    graph_.nodes.push_back(std::move(node));
    return absl::OkStatus();
  }

  absl::Status MoveInFloat32(Node node) {
    for (ValueId& id : node.inputs) {
      if (!IsHalfValue(graph_, id)) continue;
      if (halves_[id].twin == kNoValue) RETURN_IF_ERROR(At(node.place, Upcast(id, node.place)));
      id = halves_[id].twin;
    }
    std::vector<Node> downcasts;
    for (ValueId& id : node.outputs) {
      if (!IsHalfValue(graph_, id)) continue;
      const ValueId half = std::exchange(id, AddFloat32Like(id));
      NoteComputedInFloat32(half, id);
      ASSIGN_OR_RETURN(
          downcasts.emplace_back(),
          MakeImplicitCast(graph_, operators_, id, graph_.values[half].dtype, half, node.place));
    }
    graph_.nodes.push_back(std::move(node));
    std::ranges::move(downcasts, std::back_inserter(graph_.nodes));
    return absl::OkStatus();
  }

  absl::Status Upcast(ValueId half, const std::string& place) {
    const ValueId twin = halves_[half].twin = AddFloat32Like(half);
    ASSIGN_OR_RETURN(Node cast,
                     MakeImplicitCast(graph_, operators_, half, DType::kFloat32, twin, place));
    if (const Tensor& constant = graph_.values[half].constant) {
      ASSIGN_OR_RETURN(graph_.values[twin].constant, Evaluate(*cast.op, {constant}));
    } else {
      graph_.nodes.push_back(std::move(cast));
    }
    return absl::OkStatus();
  }

  // It keeps the symbols of the half value's shape, which later nodes were inferred with.
  ValueId AddFloat32Like(ValueId half) {
    ValueInfo info = graph_.values[half].WithoutContent();
    info.dtype = DType::kFloat32;
    return graph_.AddValue(std::move(info));
  }

  void NoteComputedInFloat32(ValueId half, ValueId twin) {
    halves_[half].twin = twin;
    halves_[half].computed_in_float32 = true;
  }

  Graph& graph_;
  const OperatorRegistry& operators_;
  // Both vectors are indexed by the ValueIds that the graph started with, which include every half
  // value.
  std::vector<bool> rounded_;
  std::vector<HalfValue> halves_;
  Replacements replacements_;
};

}  // namespace

absl::StatusOr<Node> MakeImplicitCast(Graph& graph, const OperatorRegistry& operators, ValueId from,
                                      DType type, ValueId to, const std::string& place) {
  Node cast = {.op_type = "Cast",
               .version = 13,
               .place = place,
               .inputs = {from},
               .outputs = {to},
               .attributes = {{"to", static_cast<int64_t>(type)}}};
  ASSIGN_OR_RETURN(cast.op, operators.Make(kOnnxDomain, "Cast", cast.attributes,
                                           NodeOperands(cast, graph.values).info()));
  cast.attributes.emplace_back(kImplicit, int64_t{1});
  return cast;
}

bool IsUpcast(const Graph& graph, const Node& node) {
  return IsCast(node) && IsHalfValue(graph, node.inputs[0]) && node.outputs[0] != kNoValue &&
         graph.values[node.outputs[0]].dtype == DType::kFloat32;
}

absl::Status KeepHalvesInFloat32(Graph& graph, const OperatorRegistry& operators) {
  const auto is_half = [](const ValueInfo& info) { return kHalfTypes.contains(info.dtype); };
  if (std::ranges::none_of(graph.values, is_half)) return absl::OkStatus();
  SkipIdentityCasts(graph);
  return Float32Twins(graph, operators).Run();
}

}  // namespace onnxd
