// com.microsoft's mixture-of-experts operators: MoE, QMoE and MoEGroupRouter.
#include "engine/base/text.h"
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/matmul/mixture_of_experts.h"

namespace onnxd {
namespace {

using simd::Activation;
using Fusion = MixtureOfExperts::Fusion;

void ReadActivation(NodeReader& node, MixtureOfExperts::Options& options) {
  const Activation swiglu = Activation::Silu(node.Float("activation_alpha", 1));
  // ONNX Runtime's GELU is the tanh approximation here.
  options.activation =
      node.Choice<Activation>("activation_type", {{"relu", Activation::Relu()},
                                                  {"gelu", Activation::GeluTanh()},
                                                  {"geglu", Activation::GeluTanh()},
                                                  {"silu", Activation::Silu()},
                                                  {"swiglu", swiglu},
                                                  {"identity", Activation()}});
  const std::string type = node.Has("activation_type") ? node.String("activation_type") : "";
  const float limit = node.Float("swiglu_limit", Activation::kInfinity);
  const float up_offset = node.Float("activation_beta", 0);
  const int64_t fusion = node.Int("swiglu_fusion", 0);
  if (node.Bool("swiglu_limit_after_activation", false)) {
    node.Refuse(Unsupported("swiglu_limit_after_activation must be 0"));
  }
  if (type == "swiglu") {
    options.limit = limit;
    options.up_offset = up_offset;
  } else if (type != "geglu") {
    return;
  }
  if (node.has_input(options.fc3.weights) ? fusion != 0 : fusion != 1 && fusion != 2) {
    node.Refuse(
        Invalid("swiglu_fusion must be 0 with fc3 and 1 or 2 without it, but is %d", fusion));
    return;
  }
  options.fusion = static_cast<Fusion>(fusion);
}

// Reads the attributes that MoE and QMoE share.
OperatorOr MakeExperts(NodeReader& node, MixtureOfExperts::Options options) {
  ReadActivation(node, options);
  options.k = node.Int("k", 1);
  options.normalizes |= node.Bool("normalize_routing_weights", false);
  if (options.k < 1) node.Refuse(Invalid("k must be positive, but is %d", options.k));
  if (node.Bool("use_sparse_mixer", false)) node.Refuse(Unsupported("use_sparse_mixer must be 0"));
  if (!node.has_input(options.fc2.weights)) {
    node.Refuse(Invalid("input %d (fc2_experts_weights) is required", options.fc2.weights));
  }
  return std::make_shared<MixtureOfExperts>(options);
}

OperatorOr MakeMoe(NodeReader& node) {
  return MakeExperts(node, {.fc1 = {2, 3}, .fc2 = {4, 5}, .fc3 = {6, 7}});
}

OperatorOr MakeQuantizedMoe(NodeReader& node) {
  const int64_t shared_bits = node.Int("expert_weight_bits", 4);
  const auto layer = [&](int index) {
    const int64_t bits =
        node.Int(absl::StrFormat("fc%d_expert_weight_bits", index + 1), shared_bits);
    if (bits != 2 && bits != 4 && bits != 8) {
      node.Refuse(
          Unsupported("fc%d's weights must have 2, 4 or 8 bits, but have %d", index + 1, bits));
    }
    return MixtureOfExperts::Layer{.weights = 2 + 3 * index,
                                   .bias = 4 + 3 * index,
                                   .scales = 3 + 3 * index,
                                   .zeros = 11 + index,
                                   .bits = static_cast<int>(bits)};
  };
  MixtureOfExperts::Options options = {.fc1 = layer(0),
                                       .fc2 = layer(1),
                                       .fc3 = layer(2),
                                       .block_size = node.Int("block_size", 0),
                                       .routing_weights = 14};
  if (options.block_size < 0) {
    node.Refuse(Invalid("block_size must not be negative, but is %d", options.block_size));
  }
  // On CPUs, ONNX Runtime's QMoE takes the softmax of the chosen logits alone, whatever
  // normalize_routing_weights says.
  options.normalizes = !node.has_input(options.routing_weights);
  node.Ignore("accuracy_level");  // The lowest precision allowed, and float32 is the highest.
  if (const std::string type = node.String("quant_type", "int"); type != "int") {
    node.Refuse(Unsupported("quant_type must be \"int\", but is %s", Quoted(type)));
  } else if (node.num_inputs() > options.routing_weights + 1) {
    node.Refuse(Invalid("integer weights take no global scales or activation scales"));
  }
  if (node.Int("weights_prepacked", -1) > 0) {
    node.Refuse(Unsupported("weights_prepacked must not be 1: that layout belongs to GPU kernels"));
  }
  return MakeExperts(node, options);
}

// DeepSeek-V3's router. It chooses groups of experts, and then experts within them, by
// sigmoid(logits) + expert_bias. The output is the log of the sigmoid at the chosen experts, so
// that MoE's softmax gives their normalized weights.
OperatorOr MakeGroupRouter(NodeReader& node) {
  const int64_t groups = node.Int("n_group", 1);
  const int64_t per_group = node.Int("group_topk", 2);
  FunctionBody body("(logits, expert_bias) => (router_probs)");
  body.Ints("groups_chosen", {node.Int("topk_group", 1)});
  body.Ints("experts_chosen", {node.Int("top_k")});
  body.Float("sentinel", node.Float("router_sentinel", -10000));
  const int64_t experts = node.input(1).size();
  if (HasRefusedInput(node)) return nullptr;
  if (experts < 1) return Unsupported("expert_bias must have a fixed size that is not 0");
  if (groups < 1 || experts % groups != 0 || per_group < 1) {
    return Invalid("n_group must divide the %d experts, and group_topk must be positive", experts);
  }
  body.Ints("experts_summed", {std::min(per_group, experts / groups)});
  body.Ints("flat_shape", {-1, experts});
  body.Ints("grouped_shape", {-1, groups, experts / groups});
  body.Ints("last_axis", {-1});
  body.Float("zero", 0);
  body.Float("lowest", kBottom<float>);
  body.Float("min_score", 1e-20f);
  body.Add(R"(flat = Reshape(logits, flat_shape)
              scores = Sigmoid(flat)
              biased = Add(scores, expert_bias)
              grouped = Reshape(biased, grouped_shape)
              best_scores, best_places = TopK(grouped, experts_summed)
              group_scores = ReduceSum(best_scores, last_axis)
              top_group_scores, top_groups = TopK <axis = 1> (group_scores, groups_chosen)
              groups_shape = Shape(group_scores)
              top_groups_shape = Shape(top_groups)
              all_masked = Expand(lowest, groups_shape)
              unmasked = Expand(zero, top_groups_shape)
              mask = ScatterElements <axis = 1> (all_masked, top_groups, unmasked)
              masked = Add(grouped, mask)
              candidates = Reshape(masked, flat_shape)
              top_biased, top_experts = TopK(candidates, experts_chosen)
              top_scores = GatherElements <axis = 1> (scores, top_experts)
              floored = Max(top_scores, min_score)
              logs = Log(floored)
              scores_shape = Shape(scores)
              sentinels = Expand(sentinel, scores_shape)
              router_probs = ScatterElements <axis = 1> (sentinels, top_experts, logs))");
  return std::move(body).Finish();
}

}  // namespace

void RegisterMoeOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, int min_inputs, int max_inputs,
                          OperatorOr (*make)(NodeReader&), std::string_view note) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = {DType::kFloat32},
             .min_inputs = min_inputs,
             .max_inputs = max_inputs,
             .make = make,
             .note = note});
  };
  add("MoE", 3, 8, MakeMoe, "Without use_sparse_mixer.");
  add("QMoE", 3, 21, MakeQuantizedMoe,
      "Integer weights of 2, 4 or 8 bits, as exported for CPUs. Without use_sparse_mixer.");
  add("MoEGroupRouter", 2, 2, MakeGroupRouter, "Only the output router_probs.");
}

}  // namespace onnxd
