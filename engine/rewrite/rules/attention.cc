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

// How many nodes may stand between a softmax and its matmul, or a matmul and each of its operands.
constexpr int kMaxSteps = 5;

// The matmul of the queries and the keys, and what is done to its result before the softmax.
struct Scores {
  const Node* matmul;
  float scale = 1;
  // The masks in the graph's order, as FusedAttention takes them. They are not merged into one
  // bias: adding a Where's fill would keep a NaN that the Where replaces, and a sum of two biases
  // rounds differently where one of them is huge.
  ValueIds masks;
  std::vector<std::optional<FusedAttention::Fill>> fills;
};

// Two factors are merged only if neither has a magnitude above 1, so that no intermediate result
// would have overflowed, and if their product is too large to flush an ordinary number to 0.
bool ShrinkTogether(float first, float second) {
  constexpr float kSmallest = 0x1p-30f;
  return std::abs(first) <= 1 && std::abs(second) <= 1 && std::abs(first * second) >= kSmallest;
}

const Node* PrivateProducer(const GraphEditor& graph, ValueId value) {
  return graph.UseCount(value) == 1 ? graph.Producer(value) : nullptr;
}

std::optional<Scores> FindScores(const GraphEditor& graph, ValueId value, int steps) {
  const Node* node = PrivateProducer(graph, value);
  if (node == nullptr || steps < 0) return std::nullopt;
  if (IsOp(*node, "MatMul") || IsOp(*node, "com.microsoft.FusedMatMul")) {
    const auto* matmul = node->As<MatMulOperator>();
    if (matmul == nullptr || matmul->options().transpose_a || node->inputs.size() != 2 ||
        !matmul->options().activation.is_none()) {
      return std::nullopt;
    }
    return Scores{node, matmul->options().alpha};
  }
  if (const std::optional<Scaling> scaling = ScalingOf(graph, node)) {
    std::optional<Scores> scores = FindScores(graph, scaling->operand, steps - 1);
    if (!scores || !scores->masks.empty()) return std::nullopt;
    if (scores->scale != 1 && !ShrinkTogether(scores->scale, scaling->factor)) return std::nullopt;
    scores->scale *= scaling->factor;
    return scores;
  }
  const bool selects = IsOp(*node, "Where");
  if (!selects && !IsOp(*node, "Add")) return std::nullopt;
  for (const int input : {selects ? 2 : 0, 1}) {
    std::optional<FusedAttention::Fill> fill;
    if (selects) {
      // A Where is a mask if it fills in a negative constant.
      const double number = graph.Scalar(node->inputs[3 - input]).value_or(0);
      if (!(number < 0)) continue;
      fill = {.when = input == 2, .value = static_cast<float>(number)};
    }
    if (std::optional<Scores> scores = FindScores(graph, node->inputs[input], steps - 1)) {
      scores->masks.push_back(node->inputs[selects ? 0 : 1 - input]);
      scores->fills.push_back(fill);
      return scores;
    }
  }
  return std::nullopt;
}

// Goes up from an operand through transpositions and scalings, and takes them into `options`. Those
// nodes may have other readers, as the keys of a KV cache do.
ValueId Absorb(const GraphEditor& graph, ValueId value, int input,
               FusedAttention::Options& options) {
  Shape& permutation = options.input_permutations[input];
  for (int step = 0; step < kMaxSteps; ++step) {
    const Node* node = graph.Producer(value);
    const std::optional<Scaling> scaling = ScalingOf(graph, node);
    const std::optional<Shape> transposed = PermutationOf(graph, node);
    if (scaling && input != FusedAttention::kValues &&
        ShrinkTogether(options.operand_scale, scaling->factor)) {
      options.operand_scale *= scaling->factor;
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

Rewrite FuseMatMulsAndSoftmax() {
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
            const std::optional<Scores> scores = FindScores(graph, match[logits], kMaxSteps);
            if (!scores || (rank != 3 && rank != 4) || !normalizer ||
                !normalizer->IsOverLastAxis(rank)) {
              return kNoValue;
            }
            ValueIds inputs = {scores->matmul->inputs[0], scores->matmul->inputs[1], match[values]};
            FusedAttention::Options options = {.output_permutation = InOrder(rank),
                                               .scale = scores->scale,
                                               .fills = scores->fills,
                                               .nan_as_zero = match[guarded] != kNoValue};
            for (const int i : {kQuery, kKeys, kValues}) {
              if (graph.info(inputs[i]).rank() != rank) return kNoValue;
              const bool swapped =
                  i == kKeys && scores->matmul->As<MatMulOperator>()->options().transpose_b;
              options.input_permutations[i] = swapped ? SwappingLastTwo(rank) : InOrder(rank);
              inputs[i] = Absorb(graph, inputs[i], i, options);
            }
            inputs.insert(inputs.end(), scores->masks.begin(), scores->masks.end());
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

// com.microsoft's Attention starts with a matmul. As a node of its own, that can be shared by the
// requests of a packed run.
Rewrite SplitProjection() {
  enum Input : uint8_t { kInput, kWeights, kBias, kMask, kPast, kAttentionBias };
  return {
      .name = "split-attention-projection",
      .pattern = Op("com.microsoft.Attention"),
      .replace =
          [](const Match& match, GraphPatch& patch) {
            const Node& root = match.root();
            const auto* rotates = FindAttribute<int64_t>(root.attributes, "do_rotary");
            const auto* widths =
                FindAttribute<std::vector<int64_t>>(root.attributes, "qkv_hidden_sizes");
            const bool has_present = root.outputs.size() > 1 && root.outputs[1] != kNoValue;
            if (InputOf(root, kPast) != kNoValue || has_present || (rotates && *rotates != 0) ||
                (widths && !widths->empty() && !AllAre(*widths, widths->front()))) {
              return kNoValue;
            }
            ValueId qkv = patch.AddOnnx("MatMul", {root.inputs[kInput], root.inputs[kWeights]});
            if (InputOf(root, kBias) != kNoValue) {
              qkv = patch.AddOnnx("Add", {qkv, root.inputs[kBias]});
            }
            Node heads = {.op_type = "MultiHeadAttention",
                          .domain = root.domain,
                          .inputs = {qkv, kNoValue, kNoValue, kNoValue, InputOf(root, kMask),
                                     InputOf(root, kAttentionBias)}};
            for (const auto& [name, value] : root.attributes) {
              if (name == "num_heads" || name == "scale" || name == "mask_filter_value" ||
                  name == "unidirectional") {
                heads.attributes.emplace_back(name, value);
              }
            }
            return patch.AddNode(std::move(heads))[0];
          },
  };
}

}  // namespace

void FuseAttention(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators,
                {FuseMatMulsAndSoftmax(), FuseOutputTranspose(), SplitProjection()});
}

}  // namespace onnxd
