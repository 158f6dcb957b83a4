// ONNX's Attention.
#include <algorithm>
#include <limits>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/multi_head.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

int64_t ReadWindow(NodeReader& node, std::string_view name) {
  const int64_t size = node.version() >= 25 ? node.Int(name, -1) : -1;
  if (size < -1) node.Refuse(Invalid("%s must be -1 or more, but is %d", name, size));
  return size < 0 || size > kMaxElements ? simd::AttentionArgs::kUnbounded : size;
}

// Converts a mask of any type to a float32 bias.
absl::StatusOr<Tensor> AsBias(const Tensor& mask) {
  if (mask.dtype() == DType::kFloat32) return mask;
  if (mask.dtype() != DType::kBool) return Converted(mask, DType::kFloat32);
  ASSIGN_OR_RETURN(Tensor bias, Tensor::Allocate(DType::kFloat32, mask.shape()));
  std::ranges::transform(mask.values<bool>(), bias.mutable_data<float>(), [](bool visible) {
    return visible ? 0 : -std::numeric_limits<float>::infinity();
  });
  return bias;
}

class Attention final : public Operator {
 public:
  explicit Attention(NodeReader& node)
      : query_heads_(node.Int("q_num_heads", 0)),
        key_heads_(node.Int("kv_num_heads", 0)),
        pads_mask_(node.version() >= 24) {
    options_.scale = node.Float("scale", 0);
    if (node.Has("scale") && options_.scale == 0)
      options_.scale = std::numeric_limits<float>::min();
    options_.softcap = node.Float("softcap");
    options_.left_window = ReadWindow(node, "left_window_size");
    options_.right_window = ReadWindow(node, "right_window_size");
    if (node.Bool("is_causal")) options_.right_window = 0;
    options_.zero_rows = simd::ZeroRows::kFullyMasked;
    const int64_t mode = node.Int("qk_matmul_output_mode");
    if (mode < 0 || mode > 3)
      node.Refuse(Invalid("qk_matmul_output_mode must be 0 to 3, but is %d", mode));
    options_.scores.stage = static_cast<simd::ScoreStage>(std::clamp<int64_t>(mode, 0, 3));
    // The softmax is always computed in float32.
    node.Ignore("softmax_precision");
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, DType::kFloat32, {kValue, kPastValue}));
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    RETURN_IF_ERROR(CheckInputShape(ctx, kLengths, "nonpad_kv_seqlen", Shape{heads.query().batch}));
    if (ctx.has_input(kMask)) {
      Shape mask = ctx.input(kMask).shape;
      if (mask.empty()) return Invalid("the mask must have at least one axis");
      if (mask.back() < heads.keys()) mask.back() = heads.keys();
      RETURN_IF_ERROR(CheckBroadcastsTo("the mask", mask, heads.ScoresShape()));
    }
    ctx.set_output_shape(0, heads.Output().shape());
    ctx.set_output_shape(1, heads.PresentKeyShape());
    ctx.set_output_shape(2, heads.PresentValueShape());
    ctx.set_output_shape(3, heads.ScoresShape());
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead heads = *Measure(ctx);
    const bool ends_keys = ctx.has_input(kMask) && (pads_mask_ || ctx.input(kMask).dim(-1) != 1);
    const int64_t mask_keys = ends_keys ? ctx.input(kMask).dim(-1) : heads.keys();
    Kernel kernel = [this, heads, mask_keys](RunContext& run) -> absl::Status {
      simd::AttentionArgs args = options_;
      args.query = heads.query().Over(run.input<float>(kQuery));
      args.key = heads.key().Over(run.input<float>(kKey));
      args.value = heads.value().Over(run.input<float>(kValue));
      args.scores.data = run.output<float>(3);
      args.extent = [&](int64_t sample) -> simd::SequenceExtent {
        if (!run.has_input(kLengths)) return {heads.past_length(), mask_keys};
        const int64_t length =
            std::clamp<int64_t>(run.input<int64_t>(kLengths)[sample], 0, kMaxElements);
        // With a cache that is kept outside the node, the queries are the last valid tokens.
        return {run.has_input(kPastKey) ? heads.past_length() : length - heads.query().tokens,
                std::min(length, mask_keys)};
      };
      Tensor bias;
      if (run.has_input(kMask)) {
        ASSIGN_OR_RETURN(bias, AsBias(run.input_tensor(kMask)));
        args.masks.push_back({.bias = BroadcastHeads<float>(bias)});
      }
      return heads.Run(std::move(args),
                       {OptionalInput(run, kPastKey), OptionalInput(run, kPastValue),
                        OptionalOutput(run, 1), OptionalOutput(run, 2)},
                       run);
    };
    return std::move(kernel).WithScratch(simd::AttentionScratchBytes(heads.sizes(), ctx.workers()));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return LeadingBatchAxis(ctx, {kQuery, kKey, kValue, IsPerSample(ctx, kMask) ? kMask : kQuery,
                                  kPastKey, kPastValue, kLengths});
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

  int64_t query_heads_;
  int64_t key_heads_;
  // A mask that is too short hides the remaining keys. Before opset 24, one column broadcasts.
  bool pads_mask_;
  simd::AttentionArgs options_ = {};
};

}  // namespace

void RegisterAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "Attention",
           .versions = {23, 24, 25},
           .types = {DType::kFloat32},
           .make = FromNode<Attention>});
}

}  // namespace onnxd
