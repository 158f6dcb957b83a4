#include "engine/ops/attention/masked_attention.h"

#include <algorithm>

#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

absl::Status CheckMask(Dims mask, const MultiHead& heads) {
  const int64_t batch = heads.query().batch;
  const int64_t keys = heads.keys();
  const auto may_have = [&](int64_t size) { return !SurelyDiffer(mask[0], size); };
  if (mask.size() == 1 && (may_have(batch) || may_have(MultiplySizes(batch, 2)) ||
                           may_have(AddSizes(MultiplySizes(batch, 3), 2)))) {
    return absl::OkStatus();
  }
  if (mask.size() == 2) return CheckBroadcastsTo("the mask", mask, Shape{batch, keys});
  if (mask.size() == 3)
    return CheckBroadcastsTo("the mask", mask, Shape{batch, heads.query().tokens, keys});
  const int64_t positions = std::max(keys, AddSizes(heads.past_length(), heads.query().tokens));
  if (mask.size() == 4 && (!IsKnown(mask[3]) || mask[3] >= positions))
    return CheckShape("a mask of four axes", mask, Shape{batch, 1, mask[3], mask[3]});
  return Invalid(
      "the mask must be [batch], [2 * batch], [3 * batch + 2], [batch, keys], [batch, queries, "
      "keys] or [batch, 1, n, n] with n at least the number of keys, but is %s",
      ShapeString(mask));
}

absl::Status CheckMaskAndBias(std::optional<Dims> mask, std::optional<Dims> bias,
                              const MultiHead& heads) {
  if (bias) RETURN_IF_ERROR(CheckBroadcastsTo("attention_bias", *bias, heads.ScoresShape()));
  return mask ? CheckMask(*mask, heads) : absl::OkStatus();
}

}  // namespace

MaskedAttention::MaskedAttention(NodeReader& node, const CommonInputs& inputs, bool causal)
    : inputs_(inputs),
      heads_(ReadHeadCount(node, "num_heads")),
      scale_(node.Float("scale", 0)),
      mask_filter_value_(node.Float("mask_filter_value", -10000)),
      causal_(causal) {
  if (inputs.past_length && !node.has_input(*inputs.past_length))
    node.Refuse(Invalid("past_present_share_buffer needs the input past_sequence_length"));
}

absl::StatusOr<MultiHead> MaskedAttention::Measure(const NodeInfo& node) const {
  RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt32, {inputs_.mask}));
  RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, {inputs_.attention_bias}));
  ASSIGN_OR_RETURN(MultiHead heads, MeasureOperands(node));
  if (const std::optional<int> length = inputs_.past_length) {
    RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt32, {*length}));
    RETURN_IF_ERROR(CheckOneElement(node, *length, "past_sequence_length"));
    ASSIGN_OR_RETURN(heads, heads.WithFixedCapacity(KnownLength(node, *length)));
  }
  RETURN_IF_ERROR(CheckMaskAndBias(OptionalShape(node, inputs_.mask),
                                   OptionalShape(node, inputs_.attention_bias), heads));
  return heads;
}

absl::StatusOr<MultiHead> MaskedAttention::MeasureRun(const MultiHead& planned,
                                                      const RunContext& run) const {
  if (!inputs_.past_length) return planned;
  const int64_t length = *run.input<int32_t>(*inputs_.past_length);
  if (length < 0) return Invalid("past_sequence_length is negative: %d", length);
  ASSIGN_OR_RETURN(const MultiHead heads, planned.WithFixedCapacity(length));
  const auto shape_of = [&](int input) {
    return run.has_input(input) ? std::optional<Dims>(run.input_tensor(input).shape())
                                : std::nullopt;
  };
  RETURN_IF_ERROR(
      CheckMaskAndBias(shape_of(inputs_.mask), shape_of(inputs_.attention_bias), heads));
  return heads;
}

std::optional<int> MaskedAttention::BatchAxisWith(const BatchContext& ctx,
                                                  const std::array<int, 5>& inputs) const {
  if (ctx.has_input(inputs_.mask) && ctx.input(inputs_.mask).dim(0) != ctx.input(0).dim(0))
    return std::nullopt;
  const int bias = IsPerSample(ctx, inputs_.attention_bias) ? inputs_.attention_bias : 0;
  return LeadingBatchAxis(
      ctx, {inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], inputs_.mask, bias});
}

absl::Status MaskedAttention::Attend(const MultiHead& heads, simd::AttentionArgs args,
                                     const MultiHead::Caches& caches, RunContext& run) const {
  args.scale = scale_;
  // A single query is the last token, and sees every key.
  if (causal_ && heads.query().tokens > 1) args.right_window = 0;
  if (run.has_input(inputs_.attention_bias))
    args.masks.push_back({.bias = BroadcastHeads<float>(run.input_tensor(inputs_.attention_bias))});
  Tensor mask;
  if (run.has_input(inputs_.mask)) {
    ASSIGN_OR_RETURN(mask, MaskAsBias(heads, run.input_tensor(inputs_.mask)));
    args.masks.push_back({.bias = BroadcastHeads<float>(mask)});
  }
  return heads.Run(std::move(args), caches, run);
}

absl::StatusOr<Tensor> MaskedAttention::MaskAsBias(const MultiHead& heads,
                                                   const Tensor& mask) const {
  const int64_t batch = heads.query().batch;
  const int64_t queries = heads.query().tokens;
  const int64_t keys = heads.keys();
  const auto* given = mask.data<int32_t>();
  Shape shape = {batch, 1, mask.rank() == 4 ? queries : 1, keys};
  if (mask.rank() == 2 || mask.rank() == 3)
    shape = {mask.dim(0), 1, mask.rank() == 3 ? mask.dim(1) : 1, mask.dim(-1)};
  const auto is_visible = [&](int64_t i) {
    if (mask.rank() == 2 || mask.rank() == 3) return given[i] > 0;
    const int64_t row = i / keys;
    const int64_t key = i % keys;
    // A 1-D mask holds the end position of each sample's keys. If its length is 2 * batch, the
    // start positions follow.
    if (mask.rank() == 1)
      return key < given[row] && (mask.size() != 2 * batch || key >= given[batch + row]);
    // A square mask has one row per query position.
    const int64_t side = mask.dim(-1);
    return given[(row / queries * side + heads.past_length() + row % queries) * side + key] > 0;
  };
  ASSIGN_OR_RETURN(Tensor bias, Tensor::Allocate(DType::kFloat32, shape));
  for (int64_t i = 0; i < bias.size(); ++i)
    bias.mutable_data<float>()[i] = is_visible(i) ? 0 : mask_filter_value_;
  return bias;
}

}  // namespace onnxd
