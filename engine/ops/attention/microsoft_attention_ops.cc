// The attention operators that ONNX Runtime's transformer optimizer writes.
#include <algorithm>

#include "engine/graph/operator_registry.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/ops/attention/multi_head.h"
#include "engine/ops/elementwise/broadcast_loop.h"

namespace onnxd {
namespace {

using enum DType;

// The attributes, the mask and the bias, which mean the same in both operators.
class MaskedAttention : public Operator {
 public:
  double Flops(const NodeInfo& node) const override { return Measure(node)->Flops(); }

 protected:
  MaskedAttention(NodeReader& node, int mask_input, int bias_input)
      : mask_input_(mask_input),
        bias_input_(bias_input),
        heads_(node.Int("num_heads")),
        scale_(node.Float("scale", 0)),
        hidden_score_(node.Float("mask_filter_value", -10000)),
        causal_(node.Bool("unidirectional", false)) {}

  int64_t head_count() const { return heads_; }

  virtual absl::StatusOr<MultiHead> Measure(const NodeInfo& node) const = 0;

  absl::Status CheckMaskAndBias(const NodeInfo& node, const MultiHead& heads) const {
    RETURN_IF_ERROR(CheckInputTypes(node, kInt32, {mask_input_}));
    RETURN_IF_ERROR(CheckInputTypes(node, kFloat32, {bias_input_}));
    if (node.has_input(bias_input_)) {
      RETURN_IF_ERROR(
          CheckBroadcastsTo("attention_bias", node.input(bias_input_).shape, heads.ScoresShape()));
    }
    if (!node.has_input(mask_input_)) return absl::OkStatus();
    const Shape& mask = node.input(mask_input_).shape;
    const int64_t batch = heads.query().batch;
    if (mask.size() == 2) return CheckBroadcastsTo("the mask", mask, Shape{batch, heads.keys()});
    if (mask.size() == 3) {
      return CheckBroadcastsTo("the mask", mask, Shape{batch, heads.query().rows, heads.keys()});
    }
    if (mask.size() == 1 &&
        !(SurelyDiffer(mask[0], batch) && SurelyDiffer(mask[0], MultiplySizes(batch, 2)))) {
      return absl::OkStatus();
    }
    return Unsupported(
        "the mask must be [batch], [2 * batch], [batch, keys] or [batch, queries, keys], but is %s",
        ShapeString(mask));
  }

  // Given which inputs of its own must have rows.
  bool MaskAndBiasKeepRows(const BatchContext& ctx, std::array<int, 5> own) const {
    const bool bias_per_row = ctx.has_input(bias_input_) && ctx.input(bias_input_).rank() == 4 &&
                              ctx.input(bias_input_).dim(0) != 1;
    const bool mask_fits =
        !ctx.has_input(mask_input_) || ctx.input(mask_input_).dim(0) == ctx.input(0).dim(0);
    return mask_fits && RowsLead(ctx, {own[0], own[1], own[2], own[3], own[4], mask_input_,
                                       bias_per_row ? bias_input_ : 0});
  }

  // `args` holds the query, the key and the value.
  absl::Status Attend(const MultiHead& heads, simd::AttentionArgs args, MultiHead::Cache keys,
                      MultiHead::Cache values, RunContext& run) const {
    args.scale = scale_;
    // A lone query is the last token, and sees every key.
    if (causal_ && heads.query().rows > 1) args.causal_offset = heads.past_rows();
    ASSIGN_OR_RETURN(const Tensor bias, Bias(heads, run));
    if (bias) args.bias = BroadcastHeads(bias);
    return heads.Run(args, keys, values, run);
  }

 private:
  absl::StatusOr<Tensor> MaskTerm(const MultiHead& heads, const Tensor& mask) const {
    const int64_t batch = heads.query().batch;
    const int64_t keys = heads.keys();
    const auto* given = mask.data<int32_t>();
    const Shape shape =
        mask.rank() == 1 ? Shape{batch, 1, 1, keys}
                         : Shape{mask.dim(0), 1, mask.rank() == 3 ? mask.dim(1) : 1, mask.dim(-1)};
    ASSIGN_OR_RETURN(Tensor term, Tensor::Allocate(kFloat32, shape));
    for (int64_t i = 0; i < term.size(); ++i) {
      // A vector holds where each row's keys end, and then perhaps where they start.
      const bool seen = mask.rank() > 1
                            ? given[i] > 0
                            : i % keys < given[i / keys] &&
                                  (mask.size() == batch || i % keys >= given[batch + i / keys]);
      term.mutable_data<float>()[i] = seen ? 0 : hidden_score_;
    }
    return term;
  }

  absl::StatusOr<Tensor> Bias(const MultiHead& heads, const RunContext& run) const {
    Tensor bias = run.has_input(bias_input_) ? run.input_tensor(bias_input_) : Tensor();
    if (!run.has_input(mask_input_)) return bias;
    ASSIGN_OR_RETURN(Tensor mask, MaskTerm(heads, run.input_tensor(mask_input_)));
    if (!bias) return mask;
    ASSIGN_OR_RETURN(const Shape shape, Broadcast(mask.shape(), bias.shape()));
    ASSIGN_OR_RETURN(Tensor sum, Tensor::Allocate(kFloat32, shape));
    BroadcastLoop({kFloat32, shape}, {{kFloat32, mask.shape()}, {kFloat32, bias.shape()}})
        .Run(simd::BinaryKind::kAdd, mask.data<float>(), bias.data<float>(),
             sum.mutable_data<float>(), run.parallel());
    return sum;
  }

  int mask_input_;
  int bias_input_;
  int64_t heads_;
  float scale_;
  float hidden_score_;
  bool causal_;
};

// Projects its input to queries, keys and values with one matrix.
class Attention final : public MaskedAttention {
 public:
  explicit Attention(NodeReader& node)
      : MaskedAttention(node, kMask, kAttentionBias), widths_(node.Ints("qkv_hidden_sizes")) {
    node.Ignore("rotary_embedding_dim");
    for (const char* name : {"do_rotary", "past_present_share_buffer"}) {
      if (node.Bool(name, false)) node.Refuse(Unsupported("%s must be 0", name));
    }
    const auto is_size = [](int64_t width) { return width > 0 && width <= kMaxElements; };
    if (!widths_.empty() && (widths_.size() != 3 || !std::ranges::all_of(widths_, is_size))) {
      node.Refuse(Invalid("qkv_hidden_sizes must be three positive sizes"));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {kWeights, kBias, kPast}));
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    ctx.set_output_shape(0, heads.Output().shape());
    Shape present = heads.Present(heads.key()).shape();
    present.insert(present.begin(), 2);
    ctx.set_output_shape(1, present);
    if (ctx.has_output(1) && SurelyDiffer(heads.key().depth, heads.value().depth)) {
      return Invalid("keys and values of different sizes cannot share the present output");
    }
    return CheckMaskAndBias(ctx, heads);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead heads = *Measure(ctx);
    Kernel kernel = [this, heads,
                     width = ctx.input(kWeights).dim(1)](RunContext& run) -> absl::Status {
      const Tensor& x = run.input_tensor(kInput);
      ASSIGN_OR_RETURN(Tensor projected,
                       Tensor::Allocate(kFloat32, Shape{x.dim(0), x.dim(1), width}));
      ASSIGN_OR_RETURN(const simd::PackedWeights weights,
                       weights_ ? *weights_ : Pack(run.input_tensor(kWeights)));
      simd::Gemm({.rows = x.dim(0) * x.dim(1),
                  .a = x.data<float>(),
                  .a_stride = x.dim(2),
                  .b = weights,
                  .c = projected.mutable_data<float>(),
                  .c_stride = width,
                  .epilogue = {.bias = run.input<float>(kBias)}},
                 run.parallel());
      const float* next = projected.data<float>();
      const auto take = [&](const Heads& part) -> simd::HeadArray<const float> {
        return {std::exchange(next, next + part.heads * part.depth), part.rows * width, part.depth,
                width};
      };
      const MultiHead::Cache keys = {run.input<float>(kPast), run.output<float>(1)};
      MultiHead::Cache values = keys;
      if (keys.past != nullptr) values.past += run.input_tensor(kPast).size() / 2;
      if (keys.present != nullptr) values.present += run.output_tensor(1).size() / 2;
      return Attend(
          heads,
          {.query = take(heads.query()), .key = take(heads.key()), .value = take(heads.value())},
          keys, values, run);
    };
    return std::move(kernel).WithScratch(simd::AttentionScratchBytes(heads.sizes(), ctx.workers()));
  }

  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override {
    const Tensor* weights = node.constant(kWeights);
    if (weights == nullptr || weights->dtype() != kFloat32 || weights->rank() != 2)
      return Binding{};
    auto bound = std::make_shared<Attention>(*this);
    ASSIGN_OR_RETURN(bound->weights_, Pack(*weights));
    return Binding{bound, {kWeights}};
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override {
    return output == 0 && !ctx.has_input(kPast) && MaskAndBiasKeepRows(ctx, {kInput})
               ? std::optional(0)
               : std::nullopt;
  }

  double Flops(const NodeInfo& node) const override {
    return MaskedAttention::Flops(node) + 2.0 * static_cast<double>(node.input(kInput).size()) *
                                              static_cast<double>(node.input(kWeights).dim(1));
  }

 private:
  enum Input : uint8_t { kInput, kWeights, kBias, kMask, kPast, kAttentionBias };

  static absl::StatusOr<simd::PackedWeights> Pack(const Tensor& weights) {
    return simd::PackedWeights::Pack(
        {weights.data<float>(), weights.dim(0), weights.dim(1), weights.dim(1), 1});
  }

  absl::StatusOr<MultiHead> Measure(const NodeInfo& node) const override {
    RETURN_IF_ERROR(CheckInputShape(node, kInput, "the input", Shape(3, kUnknown)));
    const ValueInfo& x = node.input(kInput);
    RETURN_IF_ERROR(CheckInputShape(node, kWeights, "the weights", Shape{x.dim(2), kUnknown}));
    const int64_t total = node.input(kWeights).dim(1);
    RETURN_IF_ERROR(CheckInputShape(node, kBias, "the bias", Shape{total}));
    const std::vector<int64_t> widths =
        widths_.empty() ? std::vector(3, IsKnown(total) ? total / 3 : kUnknown) : widths_;
    if (SurelyDiffer(widths[0] + widths[1] + widths[2], total)) {
      return Invalid("the weights' %d columns are not those of a query, a key and a value", total);
    }
    std::array<Heads, 3> parts;
    for (int i = 0; i < 3; ++i) {
      ASSIGN_OR_RETURN(
          parts[i], Heads::Of("a projection", Shape{x.dim(0), x.dim(1), widths[i]}, head_count()));
    }
    RETURN_IF_ERROR(
        CheckInputShape(node, kPast, "the past", Shape{2, kUnknown, kUnknown, kUnknown, kUnknown}));
    std::optional<Dims> past = OptionalShape(node, kPast);
    if (past) past = past->subspan(1);
    return MultiHead::Of(parts[0], parts[1], parts[2], past, past);
  }

  std::vector<int64_t> widths_;
  std::optional<simd::PackedWeights> weights_;
};

class MultiHeadAttention final : public MaskedAttention {
 public:
  explicit MultiHeadAttention(NodeReader& node) : MaskedAttention(node, kMask, kAttentionBias) {
    if (!node.has_input(kKey) || !node.has_input(kValue)) {
      node.Refuse(Unsupported("the key and the value must be inputs of their own, not packed"));
    }
    if (node.has_input(kSharedLength) || node.has_input(kBeams) || node.has_output(3)) {
      node.Refuse(Unsupported(
          "a cache that is shared between past and present, and the qk output, are not supported"));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {kKey, kValue, kBias, kPastKey, kPastValue}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kQuery, "the query", Shape(3, kUnknown)));
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    const auto width = [](const Heads& part) { return MultiplySizes(part.heads, part.depth); };
    const int64_t total =
        AddSizes(width(heads.query()), AddSizes(width(heads.key()), width(heads.value())));
    RETURN_IF_ERROR(CheckInputShape(ctx, kBias, "the bias", Shape{total}));
    ctx.set_output_shape(0, heads.Output().shape());
    ctx.set_output_shape(1, heads.Present(heads.key()).shape());
    ctx.set_output_shape(2, heads.Present(heads.value()).shape());
    return CheckMaskAndBias(ctx, heads);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead heads = *Measure(ctx);
    Kernel kernel = [this, heads](RunContext& run) -> absl::Status {
      const float* bias = run.input<float>(kBias);
      ASSIGN_OR_RETURN(const Tensor query, Biased(kQuery, heads.query(), bias, run));
      ASSIGN_OR_RETURN(const Tensor key, Biased(kKey, heads.key(), bias, run));
      ASSIGN_OR_RETURN(const Tensor value, Biased(kValue, heads.value(), bias, run));
      return Attend(heads,
                    {.query = heads.query().Over(query.data<float>()),
                     .key = heads.key().Over(key.data<float>()),
                     .value = heads.value().Over(value.data<float>())},
                    {run.input<float>(kPastKey), run.output<float>(1)},
                    {run.input<float>(kPastValue), run.output<float>(2)}, run);
    };
    return std::move(kernel).WithScratch(simd::AttentionScratchBytes(heads.sizes(), ctx.workers()));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return MaskAndBiasKeepRows(ctx, {kQuery, kKey, kValue, kPastKey, kPastValue}) ? std::optional(0)
                                                                                  : std::nullopt;
  }

 private:
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kBias,
    kMask,
    kAttentionBias,
    kPastKey,
    kPastValue,
    kSharedLength,
    kBeams
  };

  // Takes the input's share of `bias`. One that is already cut into heads comes from a cache, and
  // has had its bias added.
  static absl::StatusOr<Tensor> Biased(int input, const Heads& part, const float*& bias,
                                       const RunContext& run) {
    const Tensor& x = run.input_tensor(input);
    if (bias == nullptr) return x;
    const float* own = std::exchange(bias, bias + part.heads * part.depth);
    if (!part.joined) return x;
    ASSIGN_OR_RETURN(Tensor sum, Tensor::Allocate(kFloat32, x.shape()));
    const BroadcastLoop::Array whole(kFloat32, x.shape());
    BroadcastLoop(whole, {whole, {kFloat32, whole.shape.last(1)}})
        .Run(simd::BinaryKind::kAdd, x.data<float>(), own, sum.mutable_data<float>(),
             run.parallel());
    return sum;
  }

  absl::StatusOr<MultiHead> Measure(const NodeInfo& node) const override {
    ASSIGN_OR_RETURN(const Heads query,
                     Heads::Of("the query", node.input(kQuery).shape, head_count()));
    ASSIGN_OR_RETURN(const Heads key, Heads::Of("the key", node.input(kKey).shape, head_count()));
    ASSIGN_OR_RETURN(const Heads value,
                     Heads::Of("the value", node.input(kValue).shape, head_count()));
    return MultiHead::Of(query, key, value, OptionalShape(node, kPastKey),
                         OptionalShape(node, kPastValue));
  }
};

}  // namespace

void RegisterMicrosoftAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "Attention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 2,
           .max_inputs = 7,
           .max_outputs = 2,
           .make = [](NodeReader& node) -> OperatorOr { return std::make_shared<Attention>(node); },
           .note = "Without do_rotary, a shared cache or a mask of four axes."});
  ops.Add({.name = "MultiHeadAttention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .max_inputs = 10,
           .max_outputs = 4,
           .make = [](NodeReader& node) -> OperatorOr {
             return std::make_shared<MultiHeadAttention>(node);
           },
           .note = "Without packed inputs, a shared cache or the qk output."});
}

}  // namespace onnxd
