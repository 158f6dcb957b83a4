#include "engine/graph/operator.h"

#include <cstring>

namespace onnxd {

void InferContext::set_output(int i, const ValueInfo& info) {
  if (has_output(i)) *outputs_[i] = info.WithoutContent();
}

void InferContext::set_output_shape(int i, Dims shape) {
  if (!has_output(i)) return;
  outputs_[i]->has_rank = true;
  outputs_[i]->shape.assign(shape.begin(), shape.end());
}

absl::Status InferContext::set_output_sizes(int i, const ValueInfo::Elements& elements) {
  if (!has_output(i)) return absl::OkStatus();
  ValueInfo& info = *outputs_[i];
  const bool holds_numbers = IsInteger(info.dtype) || info.dtype == DType::kBool;
  if (!holds_numbers || !info.is_static() || info.size() != std::ssize(elements)) {
    return absl::OkStatus();
  }
  if (!std::ranges::all_of(elements, &ValueInfo::Element::known)) {
    info.elements = elements;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(info.constant, Tensor::Allocate(info.dtype, info.shape));
  const int64_t width = ElementSize(info.dtype);
  std::byte* to = info.constant.mutable_data();
  for (const ValueInfo::Element& element : elements) {
    const int64_t value = info.dtype == DType::kBool ? int64_t{element.value != 0} : element.value;
    std::memcpy(to, &value, width);  // The low bytes come first.
    to += width;
  }
  return absl::OkStatus();
}

std::optional<int> BatchContext::SoleBatchAxis(int input) const {
  for (int i = 0; i < num_inputs(); ++i) {
    if ((batch_axis(i) != kNoBatchAxis) != (i == input)) return std::nullopt;
  }
  return batch_axis(input);
}

std::optional<int> BatchContext::BroadcastBatchAxis(int output_index) const {
  const int rank = output(output_index).rank();
  std::optional<int> axis;
  int64_t size = kUnknown;
  for (int i = 0; i < num_inputs(); ++i) {
    if (batch_axis(i) == kNoBatchAxis) continue;
    const int aligned = batch_axis(i) + rank - input(i).rank();
    if (axis && (aligned != *axis || !SurelyEqual(size, input(i).dim(batch_axis(i))))) {
      return std::nullopt;
    }
    axis = aligned;
    size = input(i).dim(batch_axis(i));
  }
  if (!axis) return std::nullopt;
  // An operand without a batch axis must broadcast along the output's.
  for (int i = 0; i < num_inputs(); ++i) {
    if (!has_input(i) || batch_axis(i) != kNoBatchAxis) continue;
    const int own_axis = *axis - rank + input(i).rank();
    if (own_axis >= 0 && input(i).dim(own_axis) != 1) return std::nullopt;
  }
  return axis;
}

DType Operator::OutputType(const NodeInfo& node, int /*output*/) const {
  return node.has_input(0) ? node.input(0).dtype : DType::kUndefined;
}

absl::StatusOr<Binding> Operator::BindConstants(const NodeInfo& /*node*/) const {
  return Binding{};
}

std::optional<int> Operator::BatchAxis(const BatchContext& /*ctx*/, int /*output*/) const {
  return std::nullopt;
}

double Operator::Flops(const NodeInfo& node) const {
  return node.has_output(0) && node.output(0).is_static()
             ? static_cast<double>(node.output(0).size())
             : 0;
}

}  // namespace onnxd
