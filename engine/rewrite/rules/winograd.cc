#include "engine/rewrite/rules/passes.h"

#include <algorithm>
#include <array>

#include "engine/kernels/conv/grouped.h"
#include "engine/kernels/conv/winograd.h"
#include "engine/ops/conv/convolution.h"
#include "engine/ops/conv/prologue.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/normalization/batch_norm.h"
#include "engine/ops/quantized/int8_convolution.h"
#include "engine/ops/quantized/linear_quantizer.h"
#include "engine/rewrite/queries.h"

namespace onnxd {
namespace {

using enum Convolution::Input;

// A candidate change: one convolution moves to a larger tile size.
struct WinogradStep {
  Node* node;
  int tile;
  double cycles_saved_per_byte;
};

int64_t StrideOf(const Convolution& conv) {
  const Shape& strides = conv.options().window.strides;
  return strides.empty() ? 1 : strides[0];
}

bool SuitsWinograd(const Convolution& conv, const Tensor* weights) {
  const Convolution::Options& options = conv.options();
  return weights != nullptr && options.layout == Layout::kChannelsLast && !options.transposed &&
         weights->rank() == 4 && weights->dim(2) == 3 && StrideOf(conv) <= 2 &&
         AllAre(options.window.strides, StrideOf(conv)) && AllAre(options.window.dilations, 1) &&
         simd::FitsWinograd(conv.SizesOf(weights->shape()), StrideOf(conv)) &&
         !simd::HasNarrowGroups(conv.SizesOf(weights->shape()));
}

simd::Activation LastActivationOf(const Graph& graph, const Node& node) {
  if (const auto* conv = node.As<Convolution>()) return conv->options().activation;
  if (const auto* conv = node.As<PrologueConvolution>()) return conv->activation();
  if (const auto* norm = node.As<BatchNormalization>()) return norm->options().activation;
  return ActivationOf(node, graph).value_or(simd::Activation());
}

// For each value, whether a ReLU made it.
std::vector<bool> FindRectified(const Graph& graph) {
  std::vector<bool> rectified(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (LastActivationOf(graph, node).low() == 0 && node.outputs[0] != kNoValue) {
      rectified[node.outputs[0]] = true;
    }
  }
  return rectified;
}

// The batch size, height and width. For dynamic dimensions, assume batch 1 and a 20x20 image.
std::array<int64_t, 3> GuessOutputSize(const Graph& graph, const Node& node) {
  const auto size = [&](int axis, int64_t guess) {
    const int64_t known = graph.values[node.outputs[0]].dim(axis);
    return known > 0 ? known : guess;
  };
  return {size(0, 1), size(1, 20), size(2, 20)};
}

simd::ConvCost CostOf(const Graph& graph, const Node& node, int tile, bool follows_relu = false) {
  const auto [images, height, width] = GuessOutputSize(graph, node);
  return simd::CostOf3x3(node.As<Convolution>()->SizesOf(graph.values[node.inputs[kWeights]].shape),
                         images, height, width, tile, StrideOf(*node.As<Convolution>()),
                         follows_relu);
}

void ChooseFloatWinograd(Graph& graph, int64_t& budget) {
  const std::vector<bool> rectified = FindRectified(graph);
  std::vector<WinogradStep> steps;
  for (Node& node : graph.nodes) {
    const auto* conv = node.As<Convolution>();
    const Tensor* weights = conv ? &graph.values[node.inputs[kWeights]].constant : nullptr;
    if (conv == nullptr || !*weights || !SuitsWinograd(*conv, weights)) continue;
    simd::ConvCost before = CostOf(graph, node, 0, rectified[node.inputs[kImage]]);
    for (const int tile : {2, 4}) {
      if (tile * StrideOf(*conv) > 4) continue;
      const simd::ConvCost after = CostOf(graph, node, tile);
      if (after.cycles > 0.9 * before.cycles) continue;
      const int64_t added = std::max<int64_t>(after.packed_bytes - before.packed_bytes, 1);
      steps.push_back({&node, tile, (before.cycles - after.cycles) / static_cast<double>(added)});
      before = after;
    }
  }
  std::ranges::stable_sort(steps, std::greater(), &WinogradStep::cycles_saved_per_byte);
  for (const WinogradStep& step : steps) {
    Convolution::Options options = step.node->As<Convolution>()->options();
    const int64_t added = CostOf(graph, *step.node, step.tile).packed_bytes -
                          CostOf(graph, *step.node, options.winograd_tile).packed_bytes;
    if (step.tile < options.winograd_tile || added > budget) continue;
    if (options.winograd_tile == 0) {
      // The transform would spread an infinite weight over the other taps.
      if (!IsFiniteConstant(graph.values[step.node->inputs[kWeights]])) continue;
      step.node->rewrites.emplace_back("choose-winograd");
    }
    budget -= added;
    options.winograd_tile = step.tile;
    step.node->op = std::make_shared<Convolution>(std::move(options));
    step.node->op_type = "WinogradConv";
  }
}

// Whether the weights' zero point is known to be 0, or 128 for uint8. The kernel takes no other.
bool HasSymmetricWeights(const Graph& graph, const Node& node, const MatMulForm& form) {
  const int middle = graph.values[node.inputs[form[Role::kB]]].dtype == DType::kUint8 ? 128 : 0;
  const int input = form[Role::kBZero];
  if (input >= std::ssize(node.inputs) || node.inputs[input] == kNoValue) return middle == 0;
  const Tensor& zeros = graph.values[node.inputs[input]].constant;
  if (!zeros || !kInt8Types.contains(zeros.dtype())) return false;
  return std::all_of(zeros.data<uint8_t>(), zeros.data<uint8_t>() + zeros.size(),
                     [&](uint8_t zero) { return zero == middle; });
}

// Nothing is saved if the node does not suit the algorithm.
simd::Int8WinogradCost Int8CostOf(const Graph& graph, const Node& node) {
  const auto* conv = node.As<Int8Convolution>();
  if (conv == nullptr || !conv->channels_last()) return {};
  const Convolution::Options& options = conv->options();
  const Tensor& weights = graph.values[node.inputs[conv->form()[Role::kB]]].constant;
  if (!weights || weights.rank() != 4 || weights.dim(2) != 3 || weights.dim(3) != 3 ||
      options.groups != 1 || !AllAre(options.window.strides, 1) ||
      !AllAre(options.window.dilations, 1) || !HasSymmetricWeights(graph, node, conv->form())) {
    return {};
  }
  const auto [images, height, width] = GuessOutputSize(graph, node);
  return simd::CostOfInt8Winograd(
      {.rows = MultiplySizes(MultiplySizes(images, height), width),
       .k = 9 * weights.dim(1),
       .columns = weights.dim(0),
       .winograd_tiles = simd::CountWinogradTiles(images, height, width)});
}

void ChooseInt8Winograd(Graph& graph, int64_t& budget) {
  std::vector<std::pair<Node*, simd::Int8WinogradCost>> candidates;
  for (Node& node : graph.nodes) {
    const simd::Int8WinogradCost cost = Int8CostOf(graph, node);
    if (cost.saved > 0) candidates.emplace_back(&node, cost);
  }
  std::ranges::stable_sort(candidates, std::greater(), [](const auto& candidate) {
    return candidate.second.saved / static_cast<double>(candidate.second.packed_bytes);
  });
  for (const auto& [node, cost] : candidates) {
    if (cost.packed_bytes > budget) continue;
    budget -= cost.packed_bytes;
    const Int8Convolution& conv = *node->As<Int8Convolution>();
    Convolution::Options options = conv.options();
    options.winograd_tile = 4;
    node->op = std::make_shared<Int8Convolution>(conv.form(), std::move(options));
    node->rewrites.emplace_back("choose-int8-winograd");
  }
}

}  // namespace

void ChooseWinograd(Graph& graph, int64_t& budget) {
  for (const ValueInfo& value : graph.values) {
    if (value.constant) budget += value.constant.byte_size() / 2;
  }
  ChooseFloatWinograd(graph, budget);
  ChooseInt8Winograd(graph, budget);
}

}  // namespace onnxd
