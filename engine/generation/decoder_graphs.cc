#include "engine/generation/decoder_graphs.h"

#include "engine/graph/evaluate.h"
#include "engine/ops/common/builtin_operators.h"

namespace onnxd {
namespace {

absl::StatusOr<Tensor> Converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  const ValueInfo input = ValueInfo::Of(tensor.dtype(), tensor.shape());
  ValueInfo output;
  NodeOperands operands;
  operands.inputs = {&input};
  operands.outputs = {&output};
  ASSIGN_OR_RETURN(
      const OperatorPtr cast,
      BuiltinOperators().Make("", "Cast", {{"to", static_cast<int64_t>(dtype)}}, operands.info()));
  return Evaluate(*cast, {tensor});
}

}  // namespace

Shape CacheEntry::ShapeFor(int64_t length) const {
  Shape result = shape;
  result[axis] = length;
  return result;
}

Shape DecoderGraph::InputShape(size_t input, std::span<const CacheEntry> entries,
                               const Lengths& lengths) const {
  const Port& port = ports[input];
  if (port.role == Role::kPast) {
    const CacheEntry& entry = entries[port.entry];
    return entry.ShapeFor(entry.grows ? lengths.past : lengths.source);
  }
  const ValueInfo& info = input_info(input);
  if (port.role == Role::kSource) {
    return {1, lengths.source, info.rank() == 3 ? std::max(info.dim(2), kUnknown) : kUnknown};
  }
  // Leading axes that are not the batch, as in [3, batch, tokens], repeat the content.
  Shape shape = info.has_rank ? info.shape : Shape{1, 1};
  for (int64_t& size : shape) size = IsKnown(size) ? size : 1;
  shape.back() = port.role == Role::kMask         ? AddSizes(lengths.past, lengths.added)
                 : port.role == Role::kSourceMask ? lengths.source
                                                  : lengths.added;
  return shape;
}

absl::StatusOr<Tensor> DecoderGraph::PositionalInput(size_t input, const Lengths& lengths) const {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(DType::kInt64, InputShape(input, {}, lengths)));
  const std::span<int64_t> values = tensor.mutable_values<int64_t>();
  if (ports[input].role == Role::kPositions) {
    for (int64_t i = 0; i < tensor.size(); ++i) values[i] = lengths.past + i % lengths.added;
  } else {
    std::ranges::fill(values, 1);
  }
  return Converted(tensor, input_info(input).dtype);
}

absl::StatusOr<Tensor> DecoderGraph::ConvertedInput(size_t input, const Tensor& content) const {
  return Converted(content, input_info(input).dtype);
}

absl::Status DecoderGraph::CheckInput(size_t input, const Tensor& content) const {
  const ValueInfo& declared = input_info(input);
  if (!ShapesContradict(declared, ValueInfo::Of(content.dtype(), content.shape()))) {
    return absl::OkStatus();
  }
  return Invalid("an input of the graph must be %s, but would be %s", declared.ToString(),
                 content.TypeString());
}

void DecoderGraph::RemoveUnusedInputs() {
  const std::vector<bool> needed = graph.NeededValues();
  size_t kept = 0;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!needed[graph.inputs[i]]) continue;
    graph.inputs[kept] = graph.inputs[i];
    ports[kept++] = ports[i];
  }
  graph.inputs.resize(kept);
  ports.resize(kept);
}

}  // namespace onnxd
