#include "engine/generation/decoder_graphs.h"

#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

absl::StatusOr<Tensor> AsType(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype ? tensor : Converted(tensor, dtype);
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
  if (port.role == PortRole::kPast) {
    const CacheEntry& entry = entries[port.entry];
    return entry.ShapeFor(entry.grows ? lengths.past : lengths.source);
  }
  if (port.role == PortRole::kPastLength || port.role == PortRole::kSourceLength) return {1};
  const ValueInfo& info = input_info(input);
  if (port.role == PortRole::kSource) {
    return {1, lengths.source, info.rank() == 3 ? std::max(info.dim(2), kUnknown) : kUnknown};
  }
  // Leading axes that are not the batch, as in [3, batch, tokens], repeat the content.
  Shape shape = info.has_rank ? info.shape : Shape{1, 1};
  for (int64_t& size : shape) size = IsKnown(size) ? size : 1;
  shape.back() = port.role == PortRole::kMask         ? AddSizes(lengths.past, lengths.added)
                 : port.role == PortRole::kSourceMask ? lengths.source
                                                      : lengths.added;
  return shape;
}

absl::StatusOr<Tensor> DecoderGraph::PositionalInput(size_t input, const Lengths& lengths) const {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(DType::kInt64, InputShape(input, {}, lengths)));
  const std::span<int64_t> values = tensor.mutable_values<int64_t>();
  const PortRole role = ports[input].role;
  if (role == PortRole::kPositions || role == PortRole::kPastLength) {
    for (int64_t i = 0; i < tensor.size(); ++i) values[i] = lengths.past + i % lengths.added;
  } else {
    std::ranges::fill(values, role == PortRole::kSourceLength ? lengths.source : 1);
  }
  return AsType(tensor, input_info(input).dtype);
}

absl::StatusOr<Tensor> DecoderGraph::ConvertedInput(size_t input, const Tensor& content) const {
  return AsType(content, input_info(input).dtype);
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
