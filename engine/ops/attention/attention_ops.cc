// Attention and RotaryEmbedding.
#include <algorithm>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/multi_head.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

class Attention final : public Operator {
 public:
  explicit Attention(NodeReader& node)
      : query_heads_(node.Int("q_num_heads", 0)),
        key_heads_(node.Int("kv_num_heads", 0)),
        causal_(node.Bool("is_causal")),
        pads_mask_(node.version() >= 24) {
    options_.scale = node.Float("scale", 0);
    if (node.Has("scale") && options_.scale == 0)
      options_.scale = std::numeric_limits<float>::min();
    options_.softcap = node.Float("softcap");
    const int64_t mode = node.Int("qk_matmul_output_mode");
    if (mode < 0 || mode > 3)
      node.Refuse(Invalid("qk_matmul_output_mode must be 0 to 3, but is %d", mode));
    // ONNX's reference gives the capped scores in mode 0 too.
    options_.kept_stage = static_cast<simd::ScoreStage>(std::clamp<int64_t>(mode, 1, 3) - 1);
    // The softmax is always taken in float32.
    node.Ignore("softmax_precision");
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, DType::kFloat32, {kValue, kPastValue}));
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    RETURN_IF_ERROR(CheckInputShape(ctx, kLengths, "nonpad_kv_seqlen", Shape{heads.query().batch}));
    if (ctx.has_input(kMask)) {
      Shape mask = ctx.input(kMask).shape;
      if (mask.empty()) return Invalid("the mask must have at least one axis");
      if (pads_mask_ && mask.back() < heads.keys()) mask.back() = heads.keys();
      RETURN_IF_ERROR(CheckBroadcastsTo("the mask", mask, heads.ScoresShape()));
    }
    ctx.set_output_shape(0, heads.Output().shape());
    ctx.set_output_shape(1, heads.Present(heads.key()).shape());
    ctx.set_output_shape(2, heads.Present(heads.value()).shape());
    ctx.set_output_shape(3, heads.ScoresShape());
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead heads = *Measure(ctx);
    Kernel kernel = [this, heads](RunContext& run) -> absl::Status {
      simd::AttentionArgs args = options_;
      args.query = heads.query().Over(run.input<float>(kQuery));
      args.key = heads.key().Over(run.input<float>(kKey));
      args.value = heads.value().Over(run.input<float>(kValue));
      args.kept_scores = run.output<float>(3);
      if (causal_) args.causal_offset = heads.past_rows();
      ASSIGN_OR_RETURN(const Tensor bias, Bias(heads, run));
      if (bias) args.bias = BroadcastHeads(bias);
      return heads.Run(args, {run.input<float>(kPastKey), run.output<float>(1)},
                       {run.input<float>(kPastValue), run.output<float>(2)}, run);
    };
    return std::move(kernel).WithScratch(simd::AttentionScratchBytes(heads.sizes(), ctx.workers()));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const bool mask_per_row =
        ctx.has_input(kMask) && ctx.input(kMask).rank() == 4 && ctx.input(kMask).dim(0) != 1;
    const bool apart = RowsLead(
        ctx, {kQuery, kKey, kValue, mask_per_row ? kMask : kQuery, kPastKey, kPastValue, kLengths});
    return apart ? std::optional(0) : std::nullopt;
  }

  double Flops(const NodeInfo& node) const override { return Measure(node)->Flops(); }

 private:
  enum Input : uint8_t { kQuery, kKey, kValue, kMask, kPastKey, kPastValue, kLengths };

  absl::StatusOr<MultiHead> Measure(const NodeInfo& node) const {
    ASSIGN_OR_RETURN(const Heads query, Heads::Of("Q", node.input(kQuery).shape, query_heads_));
    ASSIGN_OR_RETURN(const Heads key, Heads::Of("K", node.input(kKey).shape, key_heads_));
    ASSIGN_OR_RETURN(const Heads value, Heads::Of("V", node.input(kValue).shape, key_heads_));
    return MultiHead::Of(query, key, value, OptionalShape(node, kPastKey),
                         OptionalShape(node, kPastValue));
  }

  // The mask and the lengths as one float32 term of the scores; null if there are neither.
  absl::StatusOr<Tensor> Bias(const MultiHead& heads, const RunContext& run) const {
    Tensor mask = run.has_input(kMask) ? run.input_tensor(kMask) : Tensor();
    const int64_t* lengths = run.input<int64_t>(kLengths);
    const int64_t keys = mask && !pads_mask_ ? mask.dim(-1) : heads.keys();
    if (lengths == nullptr &&
        (!mask || (mask.dtype() == DType::kFloat32 && mask.dim(-1) == keys))) {
      return mask;
    }
    Shape shape = mask.shape();
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    const int64_t given = std::exchange(shape[3], keys);
    const int64_t mask_rows = ElementCount(Dims(shape).first(3));
    if (lengths != nullptr) shape[0] = heads.query().batch;
    ASSIGN_OR_RETURN(Tensor bias, Tensor::Allocate(DType::kFloat32, shape));
    float* to = bias.mutable_data<float>();
    for (int64_t row = 0; row * keys < bias.size(); ++row) {
      const int64_t length = lengths != nullptr ? lengths[row / (shape[1] * shape[2])] : keys;
      for (int64_t k = 0; k < keys; ++k, ++to) {
        const int64_t at = row % mask_rows * given + k;
        if (k >= length || (mask && k >= given)) {
          *to = kBottom<float>;
        } else if (mask.dtype() == DType::kBool) {
          *to = mask.data<bool>()[at] ? 0 : kBottom<float>;
        } else {
          *to = mask ? static_cast<float>(mask.DoubleAt(at)) : 0;
        }
      }
    }
    return bias;
  }

  int64_t query_heads_;
  int64_t key_heads_;
  bool causal_;
  // From opset 24, a mask that is too short hides the remaining keys. Before, it broadcast.
  bool pads_mask_;
  simd::AttentionArgs options_ = {};
};

class RotaryEmbedding final : public Operator {
 public:
  explicit RotaryEmbedding(NodeReader& node)
      : heads_(node.Int("num_heads", 0)),
        rotated_(node.Int("rotary_embedding_dim", 0)),
        interleaved_(node.Bool("interleaved", false)) {
    if (rotated_ < 0) node.Refuse(Invalid("rotary_embedding_dim is negative: %d", rotated_));
  }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const Heads x, Heads::Of("the input", ctx.input(kX).shape, heads_));
    const int64_t rotated = rotated_ != 0 ? rotated_ : x.depth;
    if (IsKnown(rotated) && (rotated % 2 != 0 || (IsKnown(x.depth) && rotated > x.depth))) {
      return Invalid("the %d rotated elements must be an even number, and fit in a head", rotated);
    }
    const int64_t pairs = IsKnown(rotated) ? rotated / 2 : kUnknown;
    const bool indexed = ctx.has_input(kPositions);
    const Shape table = indexed ? Shape{kUnknown, pairs} : Shape{kUnknown, kUnknown, pairs};
    RETURN_IF_ERROR(CheckInputShape(ctx, kCosines, "cos_cache", table));
    RETURN_IF_ERROR(CheckInputShape(ctx, kSines, "sin_cache", ctx.input(kCosines).shape));
    ctx.set_output_shape(0, ctx.input(kX).shape);
    return CheckBroadcastsTo(indexed ? "position_ids" : "the caches' first two axes", Tokens(ctx),
                             Shape{x.batch, x.rows});
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Heads x = *Heads::Of("", ctx.input(kX).shape, heads_);
    return [this, x, strides = BroadcastStrides(Tokens(ctx), 2)](RunContext& run) -> absl::Status {
      const auto* positions = run.input<int64_t>(kPositions);
      const int64_t table_rows = run.input_tensor(kCosines).dim(0);
      for (int64_t i = 0; positions != nullptr && i < run.input_tensor(kPositions).size(); ++i) {
        if (positions[i] >= 0 && positions[i] < table_rows) continue;
        return Invalid("position %d is outside [0, %d]", positions[i], table_rows - 1);
      }
      const int64_t pairs = run.input_tensor(kCosines).dim(-1);
      ForEachLine({x.batch * x.rows, x.heads * x.depth, 1}, run.parallel(),
                  [&](int64_t token, int64_t) {
                    const int64_t batch = token / x.rows;
                    const int64_t row = token % x.rows;
                    const int64_t index = batch * strides[0] + row * strides[1];
                    const int64_t entry = (positions != nullptr ? positions[index] : index) * pairs;
                    for (int64_t head = 0; head < x.heads; ++head) {
                      const float* in = x.Over(run.input<float>(kX)).At(batch, head, row);
                      float* out = x.Over(run.output<float>(0)).At(batch, head, row);
                      Rotate(in, run.input<float>(kCosines) + entry,
                             run.input<float>(kSines) + entry, pairs, out);
                      std::copy(in + 2 * pairs, in + x.depth, out + 2 * pairs);
                    }
                  });
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const Dims tokens = Tokens(ctx);
    const bool apart = tokens.size() < 2 || tokens[0] == 1 ? RowsLead(ctx, {kX})
                       : ctx.has_input(kPositions)         ? RowsLead(ctx, {kX, kPositions})
                                                           : RowsLead(ctx, {kX, kCosines, kSines});
    return apart ? std::optional(0) : std::nullopt;
  }

 private:
  enum Input : uint8_t { kX, kCosines, kSines, kPositions };

  // The shape of what gives each token its angles.
  static Dims Tokens(const NodeInfo& node) {
    return node.has_input(kPositions) ? node.input(kPositions).shape
                                      : Dims(node.input(kCosines).shape).first(2);
  }

  void Rotate(const float* in, const float* cosines, const float* sines, int64_t pairs,
              float* out) const {
    const int64_t step = interleaved_ ? 2 : 1;
    const int64_t partner = interleaved_ ? 1 : pairs;
    for (int64_t i = 0; i < pairs; ++i, in += step, out += step) {
      out[0] = cosines[i] * in[0] - sines[i] * in[partner];
      out[partner] = sines[i] * in[0] + cosines[i] * in[partner];
    }
  }

  int64_t heads_;
  int64_t rotated_;
  bool interleaved_;
};

}  // namespace

void RegisterAttentionOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "Attention",
       .versions = {23, 24},
       .types = {DType::kFloat32},
       .make = [](NodeReader& node) -> OperatorOr { return std::make_shared<Attention>(node); }});
  ops.Add({.name = "RotaryEmbedding",
           .versions = {23},
           .types = {DType::kFloat32},
           .make = [](NodeReader& node) -> OperatorOr {
             return std::make_shared<RotaryEmbedding>(node);
           }});
}

}  // namespace onnxd
