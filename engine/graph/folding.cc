#include "engine/graph/folding.h"

#include "engine/graph/evaluate.h"

namespace onnxd {

absl::StatusOr<bool> FoldOperands(const Operator& op, const NodeOperands& operands,
                                  const RunEnvironment& environment) {
  const auto is_tensor = [](const ValueInfo* info) { return info == nullptr || info->is_tensor(); };
  if (!std::ranges::all_of(operands.outputs, is_tensor)) return false;
  std::vector<Value> values(operands.inputs.size() + operands.outputs.size());
  std::vector<const Value*> inputs;
  std::vector<Value*> outputs;
  Value* next = values.data();
  for (const ValueInfo* info : operands.inputs) {
    inputs.push_back(info == nullptr ? nullptr : &(*next++ = info->constant));
  }
  for (const ValueInfo* info : operands.outputs) outputs.push_back(info ? next++ : nullptr);
  RETURN_IF_ERROR(Evaluate(op, inputs, outputs, environment));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] != nullptr) *operands.outputs[i] = ValueInfo::Holding(*outputs[i]);
  }
  return true;
}

int64_t StaticBytes(std::span<const ValueInfo* const> infos) {
  int64_t bytes = 0;
  for (const ValueInfo* info : infos) {
    if (info != nullptr && info->is_static()) {
      bytes = AddSizes(bytes, info->size() * ElementSize(info->dtype));
    }
  }
  return bytes;
}

bool FoldingBudget::Grant(const NodeOperands& operands) {
  constexpr int64_t kSmall = 4 << 20;
  constexpr int64_t kMostGrowth = 8;  // From 4-bit weights to float32.
  const int64_t input_bytes = StaticBytes(operands.inputs);
  const int64_t growth = StaticBytes(operands.outputs) - input_bytes;
  if (growth <= ValueInfo::kMaxSizes * ElementSize(DType::kInt64)) return true;
  if (growth > bytes_left_ || (growth > kSmall && growth / kMostGrowth > input_bytes)) return false;
  bytes_left_ -= growth;
  return true;
}

}  // namespace onnxd
