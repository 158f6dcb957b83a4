// Questions that several rules ask about a node.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/rewrite/graph_editor.h"

namespace onnxd {

// kNoValue past the node's last input.
ValueId InputOf(const Node& node, size_t input);

// True if every input has a known rank. Otherwise Infer may not have checked the operands yet.
bool HasRankedInputs(const GraphEditor& graph, const Node& node);

// True if the two shapes are equal in every run.
bool SurelySame(Dims a, Dims b);
bool SurelySame(const ValueInfo& a, const ValueInfo& b);

// A list that older versions of an operator have as an attribute, and newer ones as an input.
// Returns nullopt if it is absent or not constant.
std::optional<Shape> ListOf(const GraphEditor& graph, const Node& node, std::string_view attribute,
                            size_t input);

// The `perm` of a Transpose, with its default filled in. Returns nullopt for a null node, for
// another operator, or if the rank is unknown.
std::optional<Shape> PermutationOf(const GraphEditor& graph, const Node* node);

// The identity permutation, and the one that swaps the last two axes.
Shape InOrder(int rank);
Shape SwappingLastTwo(int rank);

// A Mul or a Div by one finite float32 constant that leaves the rank as it is.
struct Scaling {
  ValueId operand;
  float factor;
};
std::optional<Scaling> ScalingOf(const GraphEditor& graph, const Node* node);

// x * scale + shift, channel by channel.
struct Affine {
  explicit Affine(int64_t channels) : scale(channels, 1.0f), shift(channels, 0.0f) {}

  std::vector<float> scale;
  std::vector<float> shift;
};
// Returns nullopt unless the node is a BatchNormalization with constant statistics for the given
// number of channels. A fused activation is not included.
std::optional<Affine> AffineOfBatchNorm(const GraphEditor& graph, const Node& node,
                                        int64_t channels);

bool AllFinite(std::span<const float> numbers);
// True for a float32 constant without NaN or infinity.
bool IsFiniteConstant(const ValueInfo& info);
bool AllAre(Dims sizes, int64_t wanted);

}  // namespace onnxd
