// com.microsoft's LinearAttention and LinearAttentionGate. ONNX's own LinearAttention runs through
// its function body.
#include "engine/kernels/attention/linear_attention.h"

#include <algorithm>

#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/heads.h"
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;

// The state has as many heads as the value. The query and the key may have fewer heads, each then
// shared by several state heads. The query may also have more.
class LinearAttention final : public Operator {
 public:
  explicit LinearAttention(NodeReader& node)
      : query_heads_(ReadHeadCount(node, "q_num_heads")),
        state_heads_(ReadHeadCount(node, "kv_num_heads")),
        scale_(node.Float("scale", 0)),
        window_(node.Int("state_window", 0)),
        rule_(node.Choice<Rule>("update_rule", {{"gated_delta", {true, true}},
                                                {"gated", {true, false}},
                                                {"delta", {false, true}},
                                                {"linear", {false, false}}})) {
    // A hint for GPU kernels.
    node.Ignore("chunk_size");
    if (output_heads() % std::min(query_heads_, state_heads_) != 0)
      node.Refuse(Invalid("one of q_num_heads and kv_num_heads must be a multiple of the other"));
    if (window_ < 0 || window_ > kMaxWindow)
      node.Refuse(Invalid("state_window must be 0 to %d, but is %d", kMaxWindow, window_));
    if (rule_.decays && !node.has_input(kDecay))
      node.Refuse(Invalid("this update_rule needs the input decay"));
    if (rule_.corrects && !node.has_input(kRate))
      node.Refuse(Invalid("this update_rule needs the input beta"));
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {kKey, kValue, kPastState, kDecay, kRate}));
    ASSIGN_OR_RETURN(const Sizes sizes, Measure(ctx));
    Shape state = sizes.StateShape();
    if (window_ > 0) state.insert(state.begin(), window_);
    RETURN_IF_ERROR(CheckInputShape(ctx, kPastState, "past_state", state));
    const int64_t per_element = MultiplySizes(state_heads_, sizes.query.head_size);
    if (rule_.decays) RETURN_IF_ERROR(CheckGate(ctx, kDecay, "decay", per_element));
    if (rule_.corrects) RETURN_IF_ERROR(CheckGate(ctx, kRate, "beta", 1));
    ctx.set_output_shape(0, sizes.output.shape());
    ctx.set_output_shape(1, state);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [this, sizes = *Measure(ctx)](RunContext& run) -> absl::Status {
      // The window's slots, or the only state. The last slot is the running state.
      Tensor states = OptionalOutput(run, 1);
      if (!states) {
        ASSIGN_OR_RETURN(states, Tensor::Allocate(kFloat32, sizes.StateShape()));
      }
      const int64_t slot = ElementCount(sizes.StateShape());
      const int64_t earlier = states.size() - slot;
      float* state = std::fill_n(states.mutable_data<float>(), earlier, 0.0f);
      if (run.has_input(kPastState)) {
        std::ranges::copy(run.input_tensor(kPastState).values<float>().last(slot), state);
      } else {
        std::fill_n(state, slot, 0.0f);
      }
      const int64_t head_work =
          MultiplySizes(slot, sizes.query.tokens) / sizes.query.batch / state_heads_;
      constexpr int64_t kMinTaskWork = 1 << 14;
      run.parallel().ForRanges(sizes.query.batch * state_heads_, kMinTaskWork / (head_work + 1),
                               [&](int64_t begin, int64_t end, int /*worker*/) {
                                 for (int64_t head = begin; head < end; ++head)
                                   RunHead(sizes, head, state, earlier / slot, run);
                               });
      return run.CheckInterrupt();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if (window_ > 0) return std::nullopt;
    return LeadingBatchAxis(ctx, {kQuery, kKey, kValue, kPastState, kDecay, kRate});
  }

 private:
  enum Input : uint8_t { kQuery, kKey, kValue, kPastState, kDecay, kRate };
  static constexpr int64_t kMaxWindow = 8;

  struct Rule {
    bool decays;
    // True if the update uses the delta rule.
    bool corrects;
  };

  struct Sizes {
    Shape StateShape() const { return {value.batch, value.heads, key.head_size, value.head_size}; }

    Heads query;
    Heads key;
    Heads value;
    Heads output;
  };

  int64_t output_heads() const { return std::max(query_heads_, state_heads_); }

  absl::StatusOr<Sizes> Measure(const NodeInfo& node) const {
    RETURN_IF_ERROR(CheckInputShape(node, kQuery, "the query", Shape(3, kUnknown)));
    ASSIGN_OR_RETURN(const Heads query,
                     Heads::Of("the query", node.input(kQuery).shape, query_heads_));
    const Shape per_token = {query.batch, query.tokens, kUnknown};
    RETURN_IF_ERROR(CheckInputShape(node, kKey, "the key", per_token));
    RETURN_IF_ERROR(CheckInputShape(node, kValue, "the value", per_token));
    ASSIGN_OR_RETURN(const Heads value,
                     Heads::Of("the value", node.input(kValue).shape, state_heads_));
    if (query.head_size == 0 || value.head_size == 0) return Invalid("the heads must not be empty");
    Heads key = query;
    key.heads = kUnknown;
    if (const int64_t width = node.input(kKey).dim(2); IsKnown(width) && IsKnown(key.head_size)) {
      key.heads = width / key.head_size;
      if (key.heads == 0 || width % key.head_size != 0 || state_heads_ % key.heads != 0) {
        return Invalid("the key's last axis of %d must hold heads of %d, whose number divides %d",
                       width, key.head_size, state_heads_);
      }
    }
    const Sizes sizes = {
        query, key, value, {query.batch, output_heads(), query.tokens, value.head_size, true}};
    RETURN_IF_ERROR(CheckElementCount(sizes.StateShape()));
    return sizes;
  }

  // A gate has a number for each token and head, or `other` numbers for each token.
  absl::Status CheckGate(const NodeInfo& node, int input, std::string_view name,
                         int64_t other) const {
    const ValueInfo& query = node.input(kQuery);
    RETURN_IF_ERROR(
        CheckInputShape(node, input, name, Shape{query.dim(0), query.dim(1), kUnknown}));
    const int64_t width = node.input(input).dim(2);
    if (!SurelyDiffer(width, state_heads_) || !SurelyDiffer(width, other)) return absl::OkStatus();
    return Invalid("the last axis of %s must be %d or %d, but is %d", name, state_heads_, other,
                   width);
  }

  // `index` is a flat index over the state's [batch, heads]. `states` is the last slot of the
  // window, and `earlier_slots` precede it.
  void RunHead(const Sizes& sizes, int64_t index, float* states, int64_t earlier_slots,
               RunContext& run) const {
    const int64_t sample = index / state_heads_;
    const int64_t head = index % state_heads_;
    const int64_t tokens = sizes.query.tokens;
    const int64_t state_size = sizes.key.head_size * sizes.value.head_size;
    const int64_t slot = sizes.query.batch * state_heads_ * state_size;
    float* state = states + index * state_size;
    const int64_t outputs_per_state = output_heads() / state_heads_;
    const float scale = ScaleOrDefault(scale_, sizes.key.head_size);
    const auto gate = [&](int input, int64_t token) {
      const int64_t width = run.input_tensor(input).dim(2);
      return run.input<float>(input) + (sample * tokens + token) * width +
             head * (width / state_heads_);
    };
    const auto query = sizes.query.Over(run.input<float>(kQuery));
    const auto key = sizes.key.Over(run.input<float>(kKey));
    const auto value = sizes.value.Over(run.input<float>(kValue));
    const auto output = sizes.output.Over(run.output<float>(0));
    WorkMeter meter(run.parallel());
    for (int64_t token = 0; token < tokens; ++token) {
      // The token's output is not written yet, so it serves as scratch memory.
      simd::UpdateLinearState(
          {.key_size = sizes.key.head_size,
           .value_size = sizes.value.head_size,
           .key = key.At(sample, head / (state_heads_ / sizes.key.heads), token),
           .value = value.At(sample, head, token),
           .decay = rule_.decays ? gate(kDecay, token) : nullptr,
           .decay_step = rule_.decays && run.input_tensor(kDecay).dim(2) != state_heads_ ? 1 : 0,
           .rate = rule_.corrects ? gate(kRate, token) : nullptr},
          state, output.At(sample, head * outputs_per_state, token));
      for (int64_t i = head * outputs_per_state; i < (head + 1) * outputs_per_state; ++i) {
        simd::ReadLinearState(state, sizes.key.head_size, sizes.value.head_size,
                              query.At(sample, i / (output_heads() / query_heads_), token), scale,
                              output.At(sample, i, token));
        if (meter.ShouldStop(state_size)) return;
      }
      if (const int64_t age = tokens - 1 - token; age > 0 && age <= earlier_slots)
        std::copy_n(state, state_size, state - age * slot);
    }
  }

  int64_t query_heads_;
  int64_t state_heads_;
  float scale_;
  // If above 0, the states have a leading axis that holds the state after each of the last
  // `window_` tokens.
  int64_t window_;
  Rule rule_;
};

OperatorOr MakeLinearAttentionGate(NodeReader& node) {
  if (node.has_output(1) && !node.has_input(3)) return Invalid("the output beta needs the input b");
  FunctionBody body("(a, dt_bias, decay_scale, b) => (decay, beta)");
  body.Add(R"(wide = CastLike(a, dt_bias)
              biased = Add(wide, dt_bias)
              dt = Softplus(biased)
              scaled = Mul(dt, decay_scale)
              decay = CastLike(scaled, a))");
  if (node.has_output(1)) body.Add("beta = Sigmoid(b)");
  return std::move(body).Finish();
}

}  // namespace

void RegisterLinearAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "LinearAttention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 6,
           .max_outputs = 2,
           .make = FromNode<LinearAttention>});
  ops.Add({.name = "LinearAttentionGate",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 4,
           .max_outputs = 2,
           .make = MakeLinearAttentionGate});
}

}  // namespace onnxd
