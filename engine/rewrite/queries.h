// Questions that several rules ask about a node.
#pragma once

#include <optional>

#include "engine/rewrite/graph_editor.h"

namespace onnxd {

// kNoValue past the node's last input.
ValueId InputOf(const Node& node, size_t input);

// True if the two have the same sizes in every run.
bool SurelySame(Dims a, Dims b);

// Which axis of its input each axis of a Transpose's output is. Nothing for null, for another
// operator, or if the rank is unknown.
std::optional<Shape> PermutationOf(const GraphEditor& graph, const Node* node);

// The permutation that changes nothing, and the one that swaps the last two axes.
Shape InOrder(int rank);
Shape SwappingLastTwo(int rank);

// A Mul or a Div by one finite float32 constant that leaves the rank as it is.
struct Scaling {
  ValueId operand;
  float factor;
};
std::optional<Scaling> ScalingOf(const GraphEditor& graph, const Node* node);

}  // namespace onnxd
