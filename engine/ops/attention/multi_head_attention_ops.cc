// com.microsoft's MultiHeadAttention, and DecoderMaskedMultiHeadAttention, which is the same
// computation with its inputs in another order.
#include <array>
#include <limits>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/masked_attention.h"

namespace onnxd {
namespace {

using enum DType;

constexpr int kQueryInput = 0;
constexpr int kKeyInput = 1;
constexpr int kValueInput = 2;

// The positions of the other inputs.
struct Inputs {
  int bias;
  int mask;
  int attention_bias;
  int past_key;
  int past_value;
  int past_length;
  int beam_indirection;
};

// The input that holds the query, the key or the value, which may be packed with those before it.
template <typename Node>
int HolderOf(const Node& node, int operand) {
  while (!node.has_input(operand)) --operand;
  return operand;
}

class MultiHeadAttention final : public MaskedAttention {
 public:
  MultiHeadAttention(NodeReader& node, const Inputs& inputs, bool fixed_capacity, bool causal)
      : MaskedAttention(node,
                        {inputs.mask, inputs.attention_bias,
                         fixed_capacity ? std::optional(inputs.past_length) : std::nullopt},
                        causal),
        inputs_(inputs),
        follows_beams_(fixed_capacity && node.has_input(inputs.beam_indirection)) {
    if (node.has_input(kValueInput) && !node.has_input(kKeyInput))
      node.Refuse(Invalid("the value is given, but the key is not"));
    if (node.has_input(inputs.beam_indirection) && node.has_input(inputs.past_key) &&
        !fixed_capacity) {
      node.Refuse(
          Invalid("cache_indirection needs a past that shares its buffer with the present"));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(
        ctx, kFloat32,
        {kKeyInput, kValueInput, inputs_.bias, inputs_.past_key, inputs_.past_value}));
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    const int64_t hidden_sizes =
        AddSizes(heads.query().hidden_size(),
                 AddSizes(heads.key().hidden_size(), heads.value().hidden_size()));
    RETURN_IF_ERROR(CheckInputShape(ctx, inputs_.bias, "the bias", Shape{hidden_sizes}));
    if (follows_beams_) RETURN_IF_ERROR(CheckBeams(ctx, heads));
    ctx.set_output_shape(0, heads.Output().shape());
    ctx.set_output_shape(1, heads.PresentKeyShape());
    ctx.set_output_shape(2, heads.PresentValueShape());
    ctx.set_output_shape(3, heads.ScoresShape());
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead planned = *Measure(ctx);
    Kernel kernel = [this, planned](RunContext& run) -> absl::Status {
      ASSIGN_OR_RETURN(const MultiHead heads, MeasureRun(planned, run));
      const float* bias = run.input<float>(inputs_.bias);
      ASSIGN_OR_RETURN(const Operand query, Biased(kQueryInput, heads.query(), bias, run));
      ASSIGN_OR_RETURN(const Operand key, Biased(kKeyInput, heads.key(), bias, run));
      ASSIGN_OR_RETURN(const Operand value, Biased(kValueInput, heads.value(), bias, run));
      return Attend(heads,
                    {.query = query.array(),
                     .key = key.array(),
                     .value = value.array(),
                     .scores = {.data = run.output<float>(3),
                                .stage = simd::ScoreStage::kMasked,
                                .hidden = std::numeric_limits<float>::lowest()}},
                    {OptionalInput(run, inputs_.past_key), OptionalInput(run, inputs_.past_value),
                     OptionalOutput(run, 1), OptionalOutput(run, 2),
                     follows_beams_ ? run.input_tensor(inputs_.beam_indirection) : Tensor()},
                    run);
    };
    return std::move(kernel).WithScratch(
        simd::AttentionScratchBytes(planned.sizes(), ctx.workers()));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if (follows_beams_) return std::nullopt;
    return BatchAxisWith(
        ctx, {kQueryInput, kKeyInput, kValueInput, inputs_.past_key, inputs_.past_value});
  }

 private:
  // Adds the operand's slice of `bias`, and advances `bias` past it. An operand that is already
  // split into heads comes from a cache, and has had its bias added.
  static absl::StatusOr<Operand> Biased(int operand, const Heads& sizes, const float*& bias,
                                        const RunContext& run) {
    Operand given = {sizes, run.input_tensor(HolderOf(run, operand))};
    if (bias == nullptr) return given;
    const float* own = std::exchange(bias, bias + sizes.hidden_size());
    if (!sizes.token_major) return given;
    return MapHeads(given, run.parallel(), [&](int64_t head, const float* in, float* out) {
      simd::Binary(simd::BinaryKind::kAdd,
                   {{{{in, 0, 1}, {own + head * sizes.head_size, 0, 1}}}, out, 1, sizes.head_size});
    });
  }

  absl::Status CheckBeams(const NodeInfo& node, const MultiHead& heads) const {
    RETURN_IF_ERROR(CheckInputTypes(node, kInt32, {inputs_.beam_indirection}));
    const Shape& shape = node.input(inputs_.beam_indirection).shape;
    RETURN_IF_ERROR(
        CheckShape("cache_indirection", shape, Shape{kUnknown, kUnknown, heads.capacity()}));
    if (!SurelyDiffer(MultiplySizes(shape[0], shape[1]), heads.query().batch))
      return absl::OkStatus();
    return Invalid("cache_indirection has shape %s, but the batch holds %d beams in all",
                   ShapeString(shape), heads.query().batch);
  }

  // Views an input of [batch, tokens, heads, parts, head_size] as one with heads * parts heads.
  absl::StatusOr<Heads> Interleaved(std::string_view name, Dims shape, int64_t parts) const {
    RETURN_IF_ERROR(
        CheckShape(name, shape, Shape{kUnknown, kUnknown, head_count(), parts, kUnknown}));
    return Heads{shape[0], head_count() * parts, shape[1], shape[4], true};
  }

  // The query, the key and the value.
  absl::StatusOr<std::array<Heads, 3>> SplitOperands(const NodeInfo& node) const {
    const int64_t count = head_count();
    const Shape& first = node.input(kQueryInput).shape;
    if (!node.has_input(kKeyInput) && first.size() == 3) {
      ASSIGN_OR_RETURN(const Heads all, Heads::Of("the packed QKV", first, 3 * count));
      return std::array{all.Unpack(0, count), all.Unpack(count, count),
                        all.Unpack(2 * count, count)};
    }
    if (!node.has_input(kKeyInput)) {
      ASSIGN_OR_RETURN(const Heads all, Interleaved("the packed QKV", first, 3));
      return std::array{all.Unpack(0, count, 3), all.Unpack(1, count, 3), all.Unpack(2, count, 3)};
    }
    RETURN_IF_ERROR(CheckShape("the query", first, Shape(3, kUnknown)));
    ASSIGN_OR_RETURN(const Heads query, Heads::Of("the query", first, count));
    if (!node.has_input(kValueInput)) {
      ASSIGN_OR_RETURN(const Heads both,
                       Interleaved("the packed KV", node.input(kKeyInput).shape, 2));
      return std::array{query, both.Unpack(0, count, 2), both.Unpack(1, count, 2)};
    }
    ASSIGN_OR_RETURN(const Heads key, Heads::Of("the key", node.input(kKeyInput).shape, count));
    ASSIGN_OR_RETURN(const Heads value,
                     Heads::Of("the value", node.input(kValueInput).shape, count));
    return std::array{query, key, value};
  }

  absl::StatusOr<MultiHead> MeasureOperands(const NodeInfo& node) const override {
    ASSIGN_OR_RETURN(const auto parts, SplitOperands(node));
    return MultiHead::Of(parts[kQueryInput], parts[kKeyInput], parts[kValueInput],
                         OptionalShape(node, inputs_.past_key),
                         OptionalShape(node, inputs_.past_value));
  }

  Inputs inputs_;
  bool follows_beams_;
};

OperatorOr MakeMultiHeadAttention(NodeReader& node) {
  constexpr Inputs kInputs = {.bias = 3,
                              .mask = 4,
                              .attention_bias = 5,
                              .past_key = 6,
                              .past_value = 7,
                              .past_length = 8,
                              .beam_indirection = 9};
  const bool shared = node.has_input(kInputs.past_key) && node.has_input(kInputs.past_length);
  return std::make_shared<MultiHeadAttention>(node, kInputs, shared,
                                              node.Bool("unidirectional", false));
}

OperatorOr MakeDecoderMaskedAttention(NodeReader& node) {
  // Input 8, the beam width, repeats an axis of the indirection.
  constexpr Inputs kInputs = {.bias = 10,
                              .mask = 3,
                              .attention_bias = 4,
                              .past_key = 5,
                              .past_value = 6,
                              .past_length = 7,
                              .beam_indirection = 9};
  // Redundant: the node's outputs already say whether the scores are wanted.
  node.Ignore("output_qk");
  const bool shared =
      node.Bool("past_present_share_buffer", false) && node.has_input(kInputs.past_key);
  // The operator normally decodes one token. Several tokens are treated as consecutive, under a
  // causal mask.
  const bool causal = node.has_input(kInputs.past_key);
  return std::make_shared<MultiHeadAttention>(node, kInputs, shared, causal);
}

}  // namespace

void RegisterMultiHeadAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "MultiHeadAttention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .max_inputs = 10,
           .max_outputs = 4,
           .make = MakeMultiHeadAttention});
  ops.Add({.name = "DecoderMaskedMultiHeadAttention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .max_inputs = 11,
           .max_outputs = 4,
           .make = MakeDecoderMaskedAttention});
}

}  // namespace onnxd
