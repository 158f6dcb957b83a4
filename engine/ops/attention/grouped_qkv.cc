#include "engine/ops/attention/grouped_qkv.h"

#include <array>

#include "engine/ops/attention/rotary.h"

namespace onnxd {

GroupedQkv::GroupedQkv(NodeReader& node, int cosines)
    : query_heads_(ReadHeadCount(node, "num_heads")),
      key_heads_(ReadHeadCount(node, "kv_num_heads")),
      rotates_(node.Bool("do_rotary", false)),
      interleaved_(node.Bool("rotary_interleaved", false)),
      cosines_(cosines) {
  if (node.has_input(kKey) != node.has_input(kValue))
    node.Refuse(Invalid("the key and the value must both be inputs, or both be in the query"));
  if (rotates_ && !(node.has_input(cosines) && node.has_input(cosines + 1)))
    node.Refuse(Invalid("do_rotary needs the inputs cos_cache and sin_cache"));
}

absl::StatusOr<MultiHead> GroupedQkv::Measure(const NodeInfo& node,
                                              int64_t numbers_per_element) const {
  RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, {kKey, kValue}));
  const auto split = [&](int input, std::string_view name, int64_t heads) -> absl::StatusOr<Heads> {
    RETURN_IF_ERROR(CheckInputShape(node, input, name, Shape(3, kUnknown)));
    return Heads::Of(name, node.input(input).shape, heads);
  };
  std::array<Heads, 3> parts;
  if (node.has_input(kKey)) {
    ASSIGN_OR_RETURN(parts[kQuery], split(kQuery, "the query", query_heads_));
    ASSIGN_OR_RETURN(parts[kKey], split(kKey, "the key", key_heads_));
    ASSIGN_OR_RETURN(parts[kValue], split(kValue, "the value", key_heads_));
  } else {
    ASSIGN_OR_RETURN(const Heads all,
                     split(kQuery, "the packed QKV", query_heads_ + 2 * key_heads_));
    parts = {all.Unpack(0, query_heads_), all.Unpack(query_heads_, key_heads_),
             all.Unpack(query_heads_ + key_heads_, key_heads_)};
  }
  if (rotates_) RETURN_IF_ERROR(CheckTables(node, parts[kQuery].head_size));

  const auto past_shape = [&](int input) -> std::optional<Shape> {
    if (!node.has_input(input)) return std::nullopt;
    Shape shape = node.input(input).shape;
    if (!shape.empty()) shape.back() = MultiplySizes(shape.back(), numbers_per_element);
    return shape;
  };
  const std::optional<Shape> past_key = past_shape(kPastKey);
  const std::optional<Shape> past_value = past_shape(kPastValue);
  return MultiHead::Of(parts[kQuery], parts[kKey], parts[kValue], past_key, past_value);
}

absl::Status GroupedQkv::CheckTables(const NodeInfo& node, int64_t head_size) const {
  RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, {cosines_, cosines_ + 1}));
  RETURN_IF_ERROR(CheckInputShape(node, cosines_, "cos_cache", Shape(2, kUnknown)));
  RETURN_IF_ERROR(CheckInputShape(node, cosines_ + 1, "sin_cache", node.input(cosines_).shape));
  return CheckRotatedSize(MultiplySizes(node.input(cosines_).dim(1), 2), head_size);
}

GroupedQkv::Operands GroupedQkv::Read(const MultiHead& heads, const RunContext& run) {
  const bool packed = !run.has_input(kKey);
  return {{heads.query(), run.input_tensor(kQuery)},
          {heads.key(), run.input_tensor(packed ? kQuery : kKey)},
          {heads.value(), run.input_tensor(packed ? kQuery : kValue)}};
}

absl::Status GroupedQkv::Rotate(Operands& operands, const Sequences& sequences,
                                const RunContext& run) const {
  if (!rotates_) return absl::OkStatus();
  const Tensor& cosines = run.input_tensor(cosines_);
  const RotaryTables tables = {cosines.data<float>(), run.input<float>(cosines_ + 1),
                               cosines.dim(0), cosines.dim(1), interleaved_};
  const auto position_of = [&](int64_t sample, int64_t token) {
    return sequences.RotaryPosition(sample, token);
  };
  for (Operand* operand : {&operands.query, &operands.key}) {
    const Heads sizes = operand->sizes.Dense();
    ASSIGN_OR_RETURN(Tensor rotated, Tensor::Allocate(DType::kFloat32, sizes.shape()));
    RETURN_IF_ERROR(onnxd::Rotate(sizes, operand->array(), tables, position_of,
                                  sizes.Over(rotated.mutable_data<float>()), run.parallel()));
    *operand = {sizes, rotated};
  }
  return absl::OkStatus();
}

}  // namespace onnxd
