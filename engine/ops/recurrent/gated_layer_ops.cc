// The gated layers of hybrid language models such as Qwen3.5, from com.microsoft: GatedDeltaNet,
// GatedRMSNorm, GatedAdd and ScaledSiLU.
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

// Lowers a GatedDeltaNet to a LinearAttention, which has the same recurrence. The two differ in
// their layouts, and GatedDeltaNet may apply the activations of its gates itself.
class GatedDeltaNetBody {
 public:
  explicit GatedDeltaNetBody(NodeReader& node)
      : node_(node),
        gate_(node.Choice<Gate>("gate_activation", {{"none", Gate::kNone},
                                                    {"softplus", Gate::kSoftplus},
                                                    {"qwen", Gate::kSoftplus},
                                                    {"sigmoid", Gate::kSigmoid},
                                                    {"kda", Gate::kSigmoid}})),
        activates_beta_(node.Choice<bool>("beta_activation", {{"none", false}, {"sigmoid", true}})),
        normalizes_(node.Bool("qk_l2_norm", false)),
        attributes_(absl::StrFormat("%s, %s", ForwardAttributes(node, "string", {"update_rule"}),
                                    ForwardAttributes(node, "float", {"scale"}))) {
    node.Ignore("chunk_size");  // A hint for GPU kernels.
    body_.Float("lower_bound", node.Float("gate_lower_bound", -5));
    if (node.Int("state_update_capacity", 0) != 0 || node.has_input(kSequenceStarts) ||
        node.has_output(2)) {
      node.Refuse(
          Unsupported("cu_seqlens and state updates are not supported: they belong "
                      "to exports for ONNX Runtime's continuous batching"));
    }
  }

  OperatorOr Finish() && {
    RETURN_IF_ERROR(GetSizes());
    AddQueryKeyAndValue();
    if (node_.has_input(kDecay)) AddDecay();
    if (node_.has_input(kBeta)) {
      AddByToken("raw_beta", "beta", {value_heads_});
      body_.Add("rate = %s(raw_beta)", activates_beta_ ? "Sigmoid" : "Identity");
    }
    // The state is [value size, key size] here, and the other way round in LinearAttention.
    if (node_.has_input(kState)) body_.Add("past = Transpose <perm = [0, 1, 3, 2]> (state)");
    body_.Add(
        "y, present = com.microsoft.LinearAttention <q_num_heads = %d, kv_num_heads = %d, %s> "
        "(q, k, v, %s, %s, %s)",
        key_heads_, value_heads_, attributes_, node_.has_input(kState) ? "past" : "",
        node_.has_input(kDecay) ? "log_decay" : "", node_.has_input(kBeta) ? "rate" : "");
    body_.Ints("output_shape", token_axes_ == 2 ? Shape{0, 0, value_heads_, value_size_}
                                                : Shape{-1, value_heads_, value_size_});
    body_.Add(
        R"(by_head = Reshape(y, output_shape)
                 Y = CastLike(by_head, query)
                 final_state = Transpose <perm = [0, 1, 3, 2]> (present))");
    return std::move(body_).Finish();
  }

 private:
  enum Input : uint8_t { kQuery, kKey, kValue, kSequenceStarts, kDecay, kBeta, kState };
  enum class Gate : uint8_t { kNone, kSoftplus, kSigmoid };

  bool packed() const { return !node_.has_input(kValue); }

  // The numbers and sizes of the heads come from the shapes, since there are no attributes for
  // them.
  absl::Status GetSizes() {
    const ValueInfo& query = node_.input(kQuery);
    token_axes_ = query.rank() - (packed() ? 1 : 2);
    if (token_axes_ != 1 && token_axes_ != 2) {
      return Unsupported("query must have one or two token axes, but is %s", query.ToString());
    }
    if (node_.has_input(kKey) == packed()) return Invalid("key and value must be given together");
    if (!node_.has_input(kState) && (packed() || token_axes_ == 1)) {
      return Invalid("initial_state is required with packed QKV or a single token axis");
    }
    if (packed() && node_.input(kState).rank() == 4) {
      const ValueInfo& state = node_.input(kState);
      value_heads_ = state.dim(1);
      value_size_ = state.dim(2);
      key_size_ = state.dim(3);
      if (std::min({value_heads_, value_size_, key_size_, query.dim(-1)}) > 0) {
        key_heads_ = (query.dim(-1) - MultiplySizes(value_heads_, value_size_)) / key_size_ / 2;
      }
    } else if (!packed() && node_.input(kValue).rank() == query.rank()) {
      key_heads_ = query.dim(-2);
      key_size_ = query.dim(-1);
      value_heads_ = node_.input(kValue).dim(-2);
      value_size_ = node_.input(kValue).dim(-1);
    }
    if (std::min({key_heads_, key_size_, value_heads_, value_size_}) < 1) {
      return Unsupported("the numbers and sizes of the heads must be positive and known at load");
    }
    if (value_heads_ % key_heads_ == 0) return absl::OkStatus();
    return Invalid("the %d value heads must be a multiple of the %d query heads", value_heads_,
                   key_heads_);
  }

  // Reshapes to [batch, length, sizes...]. With one token axis, the state gives the batch size.
  void AddByToken(std::string_view to, std::string_view from, Shape sizes) {
    const std::string shape = absl::StrFormat("%s_shape", to);
    if (token_axes_ == 2) {
      sizes.insert(sizes.begin(), {0, 0});
      body_.Ints(shape, sizes);
    } else {
      sizes.insert(sizes.begin(), -1);
      body_.Ints(absl::StrFormat("%s_sizes", to), sizes);
      body_.Add("%s_batch = Shape <end = 1> (state) %s = Concat <axis = 0> (%s_batch, %s_sizes)",
                to, shape, to, to);
    }
    body_.Add("%s_float = Cast <to = 1> (%s) %s = Reshape(%s_float, %s)", to, from, to, to, shape);
  }

  void AddQueryKeyAndValue() {
    const int64_t key_width = MultiplySizes(key_heads_, key_size_);
    const int64_t value_width = MultiplySizes(value_heads_, value_size_);
    if (packed()) {
      body_.Ints("widths", {key_width, key_width, value_width});
      body_.Add("given_q, given_k, given_v = Split <axis = -1> (query, widths)");
    } else {
      body_.Add("given_q = Identity(query) given_k = Identity(key) given_v = Identity(value)");
    }
    AddByToken("v", "given_v", {value_width});
    body_.Ints("key_shape", {0, 0, key_width});
    body_.Ints("last_axis", {-1});
    // As in ONNX Runtime.
    body_.Float("epsilon", gate_ == Gate::kSigmoid ? 1e-6f : 1e-12f);
    for (const std::string_view x : {"q", "k"}) {
      const std::string given = absl::StrFormat("given_%s", x);
      if (!normalizes_) {
        AddByToken(x, given, {key_width});
        continue;
      }
      AddByToken(absl::StrFormat("%s_heads", x), given, {key_heads_, key_size_});
      body_.Add(R"(%1$s_squares = ReduceSumSquare(%1$s_heads, last_axis)
                   %1$s_padded = Add(%1$s_squares, epsilon)
                   %1$s_norm = Sqrt(%1$s_padded)
                   %1$s_unit = Div(%1$s_heads, %1$s_norm)
                   %1$s = Reshape(%1$s_unit, key_shape))",
                x);
    }
  }

  // The decay has a value for each head, or for each head and element of the key.
  void AddDecay() {
    const int64_t per_head = node_.input(kDecay).rank() == token_axes_ + 2 ? key_size_ : 1;
    AddByToken("raw_decay", "decay", {value_heads_, per_head});
    body_.Ints("decay_shape", {0, 0, MultiplySizes(value_heads_, per_head)});
    if (gate_ == Gate::kNone) return body_.Add("log_decay = Reshape(raw_decay, decay_shape)");
    body_.Ints("head_shape", {value_heads_, -1});
    body_.Add(R"(head_bias = Reshape(dt_bias, head_shape)
                 head_log = Reshape(a_log, head_shape)
                 a = Exp(head_log)
                 biased = Add(raw_decay, head_bias))");
    if (gate_ == Gate::kSoftplus) {
      body_.Add("dt = Softplus(biased) minus_a = Neg(a) activated = Mul(dt, minus_a)");
    } else {
      body_.Add(
          "scaled = Mul(biased, a) share = Sigmoid(scaled) activated = Mul(share, lower_bound)");
    }
    body_.Add("log_decay = Reshape(activated, decay_shape)");
  }

  NodeReader& node_;
  Gate gate_;
  bool activates_beta_;
  bool normalizes_;
  std::string attributes_;
  FunctionBody body_{
      "(query, key, value, cu_seqlens, decay, beta, state, a_log, dt_bias, capture_count, "
      "state_update_active) => (Y, final_state, state_update)"};
  int token_axes_ = 0;
  int64_t key_heads_ = kUnknown;
  int64_t key_size_ = kUnknown;
  int64_t value_heads_ = kUnknown;
  int64_t value_size_ = kUnknown;
};

OperatorOr MakeGatedDeltaNet(NodeReader& node) {
  GatedDeltaNetBody body(node);
  // The shapes that the body depends on are unknown, and the node is not emitted.
  if (HasRefusedInput(node)) return nullptr;
  return std::move(body).Finish();
}

// Normalizes each group of the last axis that is as long as the scale.
OperatorOr MakeGatedRmsNorm(NodeReader& node) {
  const bool silu =
      node.Choice<bool>("activation", {{"silu", true}, {"swish", true}, {"sigmoid", false}});
  FunctionBody body("(X, scale, gate) => (Y)");
  body.Ints("any_count", {-1});
  body.Add(R"(shape = Shape(X)
              leading = Shape <end = -1> (X)
              group_size = Shape(scale)
              grouped_shape = Concat <axis = 0> (leading, any_count, group_size)
              grouped = Reshape(X, grouped_shape)
              normalized = RMSNormalization <%s> (grouped, scale)
              joined = Reshape(normalized, shape)
              activated = %s(gate)
              Y = Mul(joined, activated))",
           ForwardAttributes(node, "float", {"epsilon"}), silu ? "Swish" : "Sigmoid");
  return std::move(body).Finish();
}

OperatorOr MakeGatedAdd(NodeReader& node) {
  if (node.has_input(3)) return Unsupported("gate_weight is not supported: only CUDA runs it");
  FunctionBody body("(X, Y, gate) => (sum)");
  body.Add("gated = Mul(Y, gate) sum = Add(X, gated)");
  return std::move(body).Finish();
}

OperatorOr MakeScaledSilu(NodeReader& node) {
  FunctionBody body("(X, scale) => (Y)");
  body.Float("alpha", node.Float("alpha", 1));
  body.Ints("scalar", {});
  body.Add("given = %s", node.has_input(1) ? "Reshape(scale, scalar)" : "Identity(alpha)");
  body.Add("factor = CastLike(given, X) scaled = Mul(X, factor) Y = Swish(scaled)");
  return std::move(body).Finish();
}

}  // namespace

void RegisterGatedLayerOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, int min_inputs, int max_inputs,
                          OperatorOr (*make)(NodeReader&)) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = {DType::kFloat32},
             .min_inputs = min_inputs,
             .max_inputs = max_inputs,
             .make = make});
  };
  // Its body does its own casts, since the state stays float32 in a float16 model.
  ops.Add({.name = "GatedDeltaNet",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kFloat32, DType::kFloat16, DType::kBFloat16},
           .max_inputs = 11,
           .max_outputs = 3,
           .make = MakeGatedDeltaNet,
           .note = "Without cu_seqlens or state updates."});
  add("GatedRMSNorm", 3, 3, MakeGatedRmsNorm);
  add("GatedAdd", 3, 4, MakeGatedAdd);
  add("ScaledSiLU", 1, 2, MakeScaledSilu);
}

}  // namespace onnxd
