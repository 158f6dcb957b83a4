#include "engine/rewrite/queries.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "engine/ops/normalization/batch_norm.h"

namespace onnxd {

ValueId InputOf(const Node& node, size_t input) {
  return input < node.inputs.size() ? node.inputs[input] : kNoValue;
}

bool HasRankedInputs(const GraphEditor& graph, const Node& node) {
  return std::ranges::all_of(node.inputs,
                             [&](ValueId id) { return id == kNoValue || graph.info(id).has_rank; });
}

bool SurelySame(Dims a, Dims b) { return std::ranges::equal(a, b, SurelyEqual); }

bool SurelySame(const ValueInfo& a, const ValueInfo& b) {
  return a.has_rank && b.has_rank && SurelySame(a.shape, b.shape);
}

std::optional<Shape> ListOf(const GraphEditor& graph, const Node& node, std::string_view attribute,
                            size_t input) {
  if (const auto* list = FindAttribute<std::vector<int64_t>>(node.attributes, attribute)) {
    return Shape(list->begin(), list->end());
  }
  const Tensor* list = graph.constant(InputOf(node, input));
  return list != nullptr ? std::optional(list->ToInts()) : std::nullopt;
}

std::optional<Shape> PermutationOf(const GraphEditor& graph, const Node* node) {
  if (node == nullptr || !IsOp(*node, "Transpose")) return std::nullopt;
  const ValueInfo& input = graph.info(node->inputs[0]);
  if (!input.has_rank) return std::nullopt;
  const auto* given = FindAttribute<std::vector<int64_t>>(node->attributes, "perm");
  if (given == nullptr || given->empty()) {
    const Shape forwards = InOrder(input.rank());
    return Shape(forwards.rbegin(), forwards.rend());
  }
  if (std::ssize(*given) != input.rank()) return std::nullopt;
  return Shape(given->begin(), given->end());
}

Shape InOrder(int rank) {
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Shape SwappingLastTwo(int rank) {
  Shape axes = InOrder(rank);
  if (rank >= 2) std::swap(axes[rank - 2], axes[rank - 1]);
  return axes;
}

std::optional<Scaling> ScalingOf(const GraphEditor& graph, const Node* node) {
  if (node == nullptr) return std::nullopt;
  const bool divides = IsOp(*node, "Div");
  if (!divides && !IsOp(*node, "Mul")) return std::nullopt;
  const int constant = !divides && graph.Scalar(node->inputs[0]) ? 0 : 1;
  const ValueId operand = node->inputs[1 - constant];
  const ValueInfo& info = graph.info(operand);
  const std::optional<double> number = graph.Scalar(node->inputs[constant]);
  if (!number || info.dtype != DType::kFloat32 ||
      graph.info(node->inputs[constant]).rank() > info.rank()) {
    return std::nullopt;
  }
  const auto factor = static_cast<float>(divides ? 1 / *number : *number);
  return std::isnormal(factor) ? std::optional(Scaling{operand, factor}) : std::nullopt;
}

std::optional<Affine> AffineOfBatchNorm(const GraphEditor& graph, const Node& node,
                                        int64_t channels) {
  const auto* norm = node.As<BatchNormalization>();
  if (norm == nullptr) return std::nullopt;
  std::array<const Tensor*, 4> statistics;
  for (size_t i = 0; i < statistics.size(); ++i) {
    statistics[i] = graph.constant(node.inputs[i + 1]);
    if (statistics[i] == nullptr || statistics[i]->size() != channels) return std::nullopt;
  }
  Affine affine(channels);
  norm->ToScaleAndShift(statistics, affine.scale.data(), affine.shift.data());
  return affine;
}

bool AllFinite(std::span<const float> numbers) {
  return std::ranges::all_of(numbers, [](float number) { return std::isfinite(number); });
}

bool IsFiniteConstant(const ValueInfo& info) {
  return info.constant && info.dtype == DType::kFloat32 && AllFinite(info.constant.values<float>());
}

bool AllAre(Dims sizes, int64_t wanted) {
  return std::ranges::count(sizes, wanted) == std::ssize(sizes);
}

}  // namespace onnxd
