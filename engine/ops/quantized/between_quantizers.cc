#include "engine/ops/quantized/between_quantizers.h"

#include "engine/graph/evaluate.h"
#include "engine/ops/common/builtin_operators.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/quantized/linear_quantizer.h"

namespace onnxd {
namespace {

using Operand = BetweenQuantizers::Operand;

// The node as its float32 operator sees it.
struct InnerNode {
  InnerNode(const BetweenQuantizers::Parts& parts, const NodeInfo& node)
      : input_infos(parts.operands.size()), output_infos(node.num_outputs()) {
    for (size_t i = 0; i < parts.operands.size(); ++i) {
      const Operand& operand = parts.operands[i];
      inputs.push_back(node.has_input(operand.value) ? &node.input(operand.value) : nullptr);
      if (inputs[i] == nullptr || operand.scale == BetweenQuantizers::kNone) continue;
      input_infos[i] = inputs[i]->WithoutContent();
      input_infos[i].dtype = DType::kFloat32;
      inputs[i] = &input_infos[i];
    }
    for (int i = 0; i < node.num_outputs(); ++i) {
      if (node.has_output(i)) output_infos[i] = node.output(i);
      outputs.push_back(node.has_output(i) ? &output_infos[i] : nullptr);
    }
  }

  std::vector<ValueInfo> input_infos;
  std::vector<ValueInfo> output_infos;
  std::vector<const ValueInfo*> inputs;
  std::vector<ValueInfo*> outputs;
};

absl::Status CheckQuantizer(const LinearQuantizer& quantizer, const ValueInfo& value,
                            const Operand& operand, const NodeInfo& node) {
  if (!node.has_input(operand.scale) || node.input(operand.scale).dtype != DType::kFloat32) {
    return Invalid("input %d must be a float32 scale", operand.scale);
  }
  if (!operand.per_column) RETURN_IF_ERROR(CheckOneElement(node, operand.scale, "each scale"));
  const ValueInfo* zero = node.has_input(operand.zero) ? &node.input(operand.zero) : nullptr;
  ValueInfo output;
  return InferOutputs(quantizer, std::array{&value, &node.input(operand.scale), zero},
                      std::array{&output});
}

}  // namespace

OperatorOr BetweenQuantizers::Make(Parts parts, const NodeInfo& node) {
  const OperatorSpec* spec = BuiltinOperators().Find(parts.domain, parts.type, parts.version);
  if (spec == nullptr) return Unsupported("it needs %s, which is not supported", parts.type);
  const InnerNode inner(parts, node);
  NodeReader reader({inner.inputs, inner.outputs}, parts.version, parts.attributes);
  OperatorOr op = spec->make(reader);
  if (!reader.faults().empty()) return reader.faults()[0];
  RETURN_IF_ERROR(op.status());
  return std::make_shared<BetweenQuantizers>(std::move(parts), *std::move(op));
}

DType BetweenQuantizers::OutputType(const NodeInfo& node, int output) const {
  if (output == 0 && parts_.result.scale != kNone) return node.input(parts_.result.value).dtype;
  const InnerNode inner(parts_, node);
  return inner_->OutputType({inner.inputs, inner.outputs}, output);
}

absl::Status BetweenQuantizers::Infer(InferContext& ctx) const {
  for (const Operand& operand : parts_.operands) {
    if (operand.scale == kNone || !ctx.has_input(operand.value)) continue;
    RETURN_IF_ERROR(CheckQuantizer(LinearQuantizer({}), ctx.input(operand.value), operand, ctx));
  }
  const InnerNode inner(parts_, ctx);
  RETURN_IF_ERROR(InferOutputs(*inner_, inner.inputs, inner.outputs));
  for (int i = 0; i < ctx.num_outputs(); ++i) {
    if (inner.output_infos[i].has_rank) ctx.set_output_shape(i, inner.output_infos[i].shape);
  }
  if (parts_.result.scale == kNone) return absl::OkStatus();
  return CheckQuantizer(LinearQuantizer({.quantizes = true, .output_type = OutputType(ctx, 0)}),
                        inner.output_infos[0], parts_.result, ctx);
}

absl::Status BetweenQuantizers::Run(RunContext& run) const {
  const auto input = [&](int i) { return run.has_input(i) ? run.input_tensor(i) : Tensor(); };
  const auto convert = [&](const LinearQuantizer& quantizer, const Tensor& value,
                           const Operand& operand) -> absl::StatusOr<Tensor> {
    if (!value || operand.scale == kNone) return value;
    return Evaluate(quantizer, {value, input(operand.scale), input(operand.zero)},
                    run.environment());
  };
  std::vector<Value> values(parts_.operands.size() + run.num_outputs());
  std::vector<const Value*> inputs;
  std::vector<Value*> outputs;
  auto next = values.begin();
  for (const Operand& operand : parts_.operands) {
    ASSIGN_OR_RETURN(*next, convert(LinearQuantizer({}), input(operand.value), operand));
    inputs.push_back(next->is_none() ? nullptr : &*next);
    ++next;
  }
  for (int i = 0; i < run.num_outputs(); ++i) {
    outputs.push_back(i == 0 || run.has_output(i) ? &next[i] : nullptr);
  }
  RETURN_IF_ERROR(Evaluate(*inner_, inputs, outputs, run.environment()));
  const LinearQuantizer quantizer(
      {.quantizes = true, .output_type = input(parts_.result.value).dtype()});
  ASSIGN_OR_RETURN(next[0], convert(quantizer, next[0].tensor(), parts_.result));
  for (int i = 0; i < run.num_outputs(); ++i) RETURN_IF_ERROR(run.SetOutput(i, next[i]));
  return absl::OkStatus();
}

Kernel BetweenQuantizers::Prepare(const PrepareContext& /*ctx*/) const {
  return [this](RunContext& run) { return Run(run); };
}

std::optional<int> BetweenQuantizers::BatchAxis(const BatchContext& ctx, int output) const {
  const auto same_for_all_samples = [&](const Operand& operand) {
    return !ctx.has_input(operand.scale) ||
           (ctx.batch_axis(operand.scale) == BatchContext::kNoBatchAxis &&
            ctx.batch_axis(operand.zero) == BatchContext::kNoBatchAxis &&
            (ctx.input(operand.scale).size() == 1 || ctx.constant(operand.value) != nullptr));
  };
  if (!same_for_all_samples(parts_.result)) return std::nullopt;
  std::vector<int> batch_axes;
  for (const Operand& operand : parts_.operands) {
    if (!same_for_all_samples(operand)) return std::nullopt;
    batch_axes.push_back(ctx.batch_axis(operand.value));
  }
  const InnerNode inner(parts_, ctx);
  return inner_->BatchAxis({{inner.inputs, inner.outputs}, batch_axes, ctx.batch_symbol()}, output);
}

}  // namespace onnxd
