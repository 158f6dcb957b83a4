#include "engine/rewrite/rounding.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "engine/ops/elementwise/elementwise.h"

namespace onnxd {
namespace {

bool IsOneOf(const Node& node, std::initializer_list<std::string_view> types) {
  return node.domain.empty() && std::ranges::find(types, node.op_type) != types.end();
}

bool IsFloatValue(const Graph& graph, ValueId id) {
  return id != kNoValue && IsFloat(graph.values[id].dtype);
}

// The index of the first input in which a small change can make the node's result jump, or nullopt
// if there is none.
std::optional<size_t> FirstSensitiveInput(const Graph& graph, const Node& node) {
  if (IsOneOf(node, {"Shape", "Size", "IsNaN"}) || !node.subgraphs.empty()) return std::nullopt;
  if (IsOneOf(node, {"Resize", "Upsample"})) return 1;
  const bool is_discrete =
      !node.outputs.empty() && node.outputs[0] != kNoValue && !IsFloatValue(graph, node.outputs[0]);
  if (is_discrete || IsOneOf(node, {"Ceil", "Floor", "Hardmax", "Mod", "OneHot", "Range", "Round",
                                    "Shrink", "Sign", "ThresholdedRelu", "TopK", "Unique"})) {
    return 0;
  }
  return std::nullopt;
}

bool IsExact(const Node& node) { return IsCast(node) || OnlyMovesElements(node); }

// Indexed by ValueId: the float values that depend on a node that is not elementwise.
std::vector<bool> FindApproximateValues(const Graph& graph) {
  std::vector<bool> approximate(graph.values.size());
  for (const Node& node : graph.nodes) {
    const bool computes_from_floats =
        std::ranges::any_of(node.inputs, [&](ValueId id) { return IsFloatValue(graph, id); }) &&
        !IsExact(node) && node.As<Elementwise>() == nullptr && !IsOneOf(node, {"Range"});
    const bool inherits = std::ranges::any_of(
        node.inputs, [&](ValueId id) { return id != kNoValue && approximate[id]; });
    for (const ValueId id : node.outputs) {
      if (IsFloatValue(graph, id)) approximate[id] = computes_from_floats || inherits;
    }
  }
  return approximate;
}

}  // namespace

bool IsCast(const Node& node) { return IsOneOf(node, {"Cast", "CastLike"}); }

bool OnlyMovesElements(const Node& node) {
  if (IsOneOf(node, {"Scatter", "ScatterElements", "ScatterND"})) {
    const auto* reduction = FindAttribute<std::string>(node.attributes, "reduction");
    return reduction == nullptr || *reduction == "none";
  }
  return IsOneOf(
      node, {"CenterCropPad",   "Compress", "Concat",         "DepthToSpace", "Dropout", "Expand",
             "Flatten",         "Gather",   "GatherElements", "GatherND",     "Pad",     "Reshape",
             "ReverseSequence", "Slice",    "SpaceToDepth",   "Split",        "Squeeze", "Tile",
             "Transpose",       "Trilu",    "Unsqueeze",      "Where"});
}

std::vector<bool> FindValuesToRound(const Graph& graph) {
  const std::vector<bool> approximate = FindApproximateValues(graph);
  std::vector<bool> rounded(graph.values.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto needs_rounded_inputs = [&](ValueId id) {
      return id != kNoValue && rounded[id] && (!approximate[id] || IsExact(*node));
    };
    const std::optional<size_t> first = std::ranges::any_of(node->outputs, needs_rounded_inputs)
                                            ? 0
                                            : FirstSensitiveInput(graph, *node);
    for (size_t i = first.value_or(node->inputs.size()); i < node->inputs.size(); ++i) {
      if (IsFloatValue(graph, node->inputs[i])) rounded[node->inputs[i]] = true;
    }
  }
  return rounded;
}

}  // namespace onnxd
