#include <algorithm>
#include <cmath>

#include "engine/ops/attention/fused_attention.h"
#include "engine/ops/matmul/matmul.h"
#include "engine/ops/normalization/softmax.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

// How far the walk goes from a softmax to its product, or from a product to its operands.
constexpr int kMostSteps = 5;

// Adding a number this low to any ordinary score gives the number itself.
constexpr double kOverwhelming = -1e20;

// What is done to the product of the queries and the keys before the softmax.
struct Scores {
  const Node* product;
  float scale = 1;
  // Each Add or Where that masks, and its input that holds the scores.
  std::vector<std::pair<const Node*, int>> masks;
};

const Node* PrivateProducer(const GraphEditor& graph, ValueId value) {
  return graph.UseCount(value) == 1 ? graph.Producer(value) : nullptr;
}

std::optional<Scores> FindScores(const GraphEditor& graph, ValueId value, int steps) {
  const Node* node = PrivateProducer(graph, value);
  if (node == nullptr || steps < 0) return std::nullopt;
  if (IsOp(*node, "MatMul") || IsOp(*node, "com.microsoft.FusedMatMul")) {
    const auto* product = node->As<MatMulOperator>();
    if (product == nullptr || product->options().transpose_a || node->inputs.size() != 2)
      return std::nullopt;
    return Scores{node, product->options().alpha};
  }
  if (const std::optional<Scaling> scaling = ScalingOf(graph, node)) {
    std::optional<Scores> scores = FindScores(graph, scaling->operand, steps - 1);
    if (!scores || !scores->masks.empty()) return std::nullopt;
    scores->scale *= scaling->factor;
    return scores;
  }
  const bool selects = IsOp(*node, "Where");
  if (!selects && !IsOp(*node, "Add")) return std::nullopt;
  for (const int input : {selects ? 2 : 0, 1}) {
    if (selects && !(graph.Scalar(node->inputs[3 - input]).value_or(0) <= kOverwhelming)) continue;
    if (std::optional<Scores> scores = FindScores(graph, node->inputs[input], steps - 1)) {
      scores->masks.emplace_back(node, input);
      return scores;
    }
  }
  return std::nullopt;
}

// The masks as one term to add; kNoValue if there are none.
ValueId AddBias(const Scores& scores, GraphPatch& patch) {
  ValueId bias = kNoValue;
  for (const auto& [node, input] : scores.masks) {
    if (IsOp(*node, "Where")) {
      ValueIds operands = node->inputs;
      operands[input] = bias != kNoValue ? bias : patch.Constant(Tensor::Scalar(0.0f));
      bias = patch.AddOnnx("Where", std::move(operands));
    } else {
      const ValueId term = node->inputs[1 - input];
      bias = bias != kNoValue ? patch.AddOnnx("Add", {bias, term}) : term;
    }
  }
  return bias;
}

// Goes up from an operand through transpositions and scalings, and takes them into `options`. They
// may have other readers, as the keys of a cache do.
ValueId Absorb(const GraphEditor& graph, ValueId value, int input,
               FusedAttention::Options& options) {
  Shape& permutation = options.input_permutations[input];
  for (int step = 0; step < kMostSteps; ++step) {
    const Node* node = graph.Producer(value);
    const std::optional<Scaling> scaling = ScalingOf(graph, node);
    const std::optional<Shape> transposed = PermutationOf(graph, node);
    if (scaling && input != FusedAttention::kValues &&
        std::isnormal(options.scale * scaling->factor)) {
      options.scale *= scaling->factor;
      value = scaling->operand;
    } else if (transposed && (input != FusedAttention::kQuery ||
                              transposed->back() + 1 == std::ssize(*transposed))) {
      for (int64_t& axis : permutation) axis = (*transposed)[axis];
      value = node->inputs[0];
    } else {
      break;
    }
  }
  return value;
}

Rewrite FuseProductsAndSoftmax() {
  using enum FusedAttention::Input;
  const Capture logits("logits", DType::kFloat32);
  const Capture weights("weights");
  const Capture guarded("guarded");
  const Capture values("values");
  const Pattern softmax = Op("Softmax", logits).As(weights);
  // PyTorch's scaled_dot_product_attention gives zeros for a query that sees no key.
  const Pattern without_nan = Op("Where", Op("IsNaN", softmax), Number(0), weights).As(guarded);
  return {
      .name = "fuse-attention",
      .pattern = Op("MatMul", AnyOf({softmax, without_nan}), values),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            const int rank = match.info(logits).rank();
            const auto* normalizer = match.node(weights)->As<Softmax>();
            const std::optional<Scores> scores = FindScores(graph, match[logits], kMostSteps);
            if (!scores || (rank != 3 && rank != 4) || !normalizer ||
                !normalizer->IsOverLastAxis(rank)) {
              return kNoValue;
            }
            ValueIds inputs = {scores->product->inputs[0], scores->product->inputs[1],
                               match[values]};
            FusedAttention::Options options = {.output_permutation = InOrder(rank),
                                               .scale = scores->scale,
                                               .nan_as_zero = match[guarded] != kNoValue};
            for (const int i : {kQuery, kKeys, kValues}) {
              if (graph.info(inputs[i]).rank() != rank) return kNoValue;
              const bool swapped =
                  i == kKeys && scores->product->As<MatMulOperator>()->options().transpose_b;
              options.input_permutations[i] = swapped ? SwappingLastTwo(rank) : InOrder(rank);
              inputs[i] = Absorb(graph, inputs[i], i, options);
            }
            inputs.push_back(AddBias(*scores, patch));
            return patch.Add<FusedAttention>("FusedAttention", std::move(inputs),
                                             std::move(options));
          },
  };
}

Rewrite FuseOutputTranspose() {
  const Capture result("result");
  return {
      .name = "fuse-attention-transpose",
      .pattern = Op("Transpose", Op("FusedAttention").As(result)),
      .replace =
          [result](const Match& match, GraphPatch& patch) {
            std::optional<Shape> permutation = PermutationOf(match.graph(), &match.root());
            if (!permutation || permutation->back() + 1 != std::ssize(*permutation))
              return kNoValue;
            const Node& attention = *match.node(result);
            FusedAttention::Options options = attention.As<FusedAttention>()->options();
            for (int64_t& axis : *permutation) axis = options.output_permutation[axis];
            options.output_permutation = *std::move(permutation);
            return patch.Add<FusedAttention>("FusedAttention", attention.inputs,
                                             std::move(options));
          },
  };
}

}  // namespace

void FuseAttention(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators, {FuseProductsAndSoftmax(), FuseOutputTranspose()});
}

}  // namespace onnxd
