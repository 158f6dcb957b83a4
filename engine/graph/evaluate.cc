#include "engine/graph/evaluate.h"

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/graph/graph.h"
#include "engine/graph/string_reservation.h"

namespace onnxd {
namespace {

template <typename T>
using Few = absl::InlinedVector<T, 4>;

absl::Status RunKernel(const Kernel& kernel, const NodeInfo& node,
                       std::span<const Value* const> inputs, std::span<Value* const> outputs,
                       const RunEnvironment& environment) {
  for (int i = 0; i < node.num_outputs(); ++i) {
    if (!node.has_output(i) || !node.output(i).is_static()) continue;
    const ValueInfo& info = node.output(i);
    ASSIGN_OR_RETURN(*outputs[i],
                     kernel.view_starts.empty()
                         ? Tensor::Allocate(info.dtype, info.shape)
                         : inputs[0]->tensor().View(info.shape, kernel.view_starts[i]).Owned());
  }
  if (!kernel.run) return absl::OkStatus();
  Buffer scratch;
  if (kernel.scratch_bytes != 0) {
    ASSIGN_OR_RETURN(scratch, Buffer::Allocate(kernel.scratch_bytes));
  }
  return RunCountingStrings(kernel, inputs, outputs, scratch.data(), environment);
}

}  // namespace

absl::Status InferOutputs(const Operator& op, std::span<const ValueInfo* const> inputs,
                          std::span<ValueInfo* const> outputs) {
  InferContext ctx(inputs, outputs);
  for (int i = 0; i < ctx.num_outputs(); ++i) {
    if (ctx.has_output(i)) *outputs[i] = ValueInfo::Unranked(op.OutputType(ctx, i));
  }
  const auto unranked = [](const ValueInfo* input) {
    return input != nullptr && input->is_tensor() && !input->has_rank;
  };
  if (!op.InfersWithoutRanks() && std::ranges::any_of(inputs, unranked)) return absl::OkStatus();
  RETURN_IF_ERROR(op.Infer(ctx));
  for (const ValueInfo* output : outputs) {
    if (output != nullptr) RETURN_IF_ERROR(CheckElementCount(output->shape));
  }
  return absl::OkStatus();
}

bool HasNothingToCompute(const NodeInfo& node) {
  for (int i = 0; i < node.num_outputs(); ++i) {
    if (node.has_output(i) && !(node.output(i).is_static() && node.output(i).size() == 0)) {
      return false;
    }
  }
  return true;
}

absl::Status Evaluate(const Operator& op, std::span<const Value* const> inputs,
                      std::span<Value* const> outputs, const RunEnvironment& environment,
                      std::span<const ValueInfo* const> declared) {
  Few<ValueInfo> infos(inputs.size() + outputs.size());
  NodeOperands operands;
  operands.inputs.resize(inputs.size());
  operands.outputs.resize(outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] != nullptr && !inputs[i]->is_none()) {
      operands.inputs[i] = &(infos[i] = ValueInfo::Holding(*inputs[i]));
    } else if (!declared.empty()) {
      operands.inputs[i] = declared[i];
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] == nullptr) continue;
    *outputs[i] = Value();
    operands.outputs[i] = &infos[inputs.size() + i];
  }
  RETURN_IF_ERROR(InferOutputs(op, operands.inputs, operands.outputs));

  if (operands.outputs_are_constant()) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i] != nullptr) *outputs[i] = operands.outputs[i]->constant;
    }
    return absl::OkStatus();
  }
  const NodeInfo node = operands.info();
  const Kernel kernel = HasNothingToCompute(node)
                            ? Kernel()
                            : op.Prepare(PrepareContext(node, environment.parallel.workers()));
  RETURN_IF_ERROR(RunKernel(kernel, node, inputs, outputs, environment));
  // An interrupted kernel may have left its outputs half written.
  RETURN_IF_ERROR(environment.control.Check());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] != nullptr && outputs[i]->is_none() && !operands.outputs[i]->optional) {
      return absl::InternalError(absl::StrCat("output ", i, " was never computed"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Evaluate(const Operator& op, const std::vector<Tensor>& inputs,
                                const RunEnvironment& environment) {
  const Few<Value> values(inputs.begin(), inputs.end());
  Few<const Value*> pointers;
  for (const Value& value : values) pointers.push_back(value.is_none() ? nullptr : &value);
  Value output;
  Value* const output_pointer = &output;
  RETURN_IF_ERROR(Evaluate(op, pointers, {&output_pointer, 1}, environment));
  return output.tensor();
}

absl::StatusOr<Tensor> Evaluate(const Operator& op, const std::vector<Tensor>& inputs) {
  Serial serial;
  const RunControl control;
  return Evaluate(op, inputs, {serial, control});
}

}  // namespace onnxd
