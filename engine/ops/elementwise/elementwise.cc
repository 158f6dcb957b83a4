#include "engine/ops/elementwise/elementwise.h"

#include <algorithm>

#include "engine/kernels/common/tasks.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/elementwise/broadcast_loop.h"

namespace onnxd {
namespace {

class ActivationOperator final : public Elementwise {
 public:
  explicit ActivationOperator(const simd::Activation& activation) : activation_(activation) {}

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return ActivationKernel(activation_);
  }

  std::optional<simd::Activation> AsActivation(const NodeInfo& /*node*/) const override {
    return activation_;
  }

 private:
  simd::Activation activation_;
};

// Wraps another operator, and appends axes of size 1 to its input 1.
class Aligned final : public Operator {
 public:
  Aligned(int64_t axis, OperatorPtr op) : axis_(axis), op_(std::move(op)) {}

  DType OutputType(const NodeInfo& node, int output) const override {
    return op_->OutputType(node, output);
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckBroadcastsTo("input 1, lined up at its axis,", SecondInput(ctx).shape,
                                      ctx.input(0).shape));
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo second = SecondInput(ctx);
    ValueInfo output = ctx.output(0);
    const std::array<const ValueInfo*, 2> inputs = {&ctx.input(0), &second};
    const std::array<ValueInfo*, 1> outputs = {&output};
    return op_->Prepare(PrepareContext(NodeInfo(inputs, outputs), ctx.workers()));
  }

 private:
  ValueInfo SecondInput(const NodeInfo& node) const {
    ValueInfo info = node.input(1).WithoutContent();
    const int64_t rank = node.input(0).rank();
    const int64_t axis = std::clamp(axis_ < 0 ? axis_ + rank : axis_, int64_t{0}, rank);
    if (info.rank() < rank - axis) info.shape.resize(rank - axis, 1);
    return info;
  }

  int64_t axis_;
  OperatorPtr op_;
};

bool CarriesSizes(const ValueInfo& info) {
  return (info.constant || info.elements) &&
         (IsSignedInteger(info.dtype) || info.dtype == DType::kBool);
}

}  // namespace

absl::Status Elementwise::Infer(InferContext& ctx) const {
  Shape shape = ctx.input(0).shape;
  bool carries_sizes = CarriesSizes(ctx.input(0));
  for (int i = 1; i < ctx.num_inputs(); ++i) {
    if (!ctx.has_input(i)) continue;
    ASSIGN_OR_RETURN(shape, Broadcast(shape, ctx.input(i).shape));
    carries_sizes = carries_sizes && CarriesSizes(ctx.input(i));
  }
  ctx.set_output_shape(0, shape);

  const int64_t count = ElementCount(shape);
  const SizeRule rule = size_rule();
  if (rule == nullptr || !carries_sizes || count <= 0) return absl::OkStatus();
  absl::InlinedVector<ValueInfo::Elements, 3> operands;
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    std::optional<ValueInfo::Elements> sizes = ctx.input(i).Sizes();
    if (!sizes || (sizes->size() != 1 && std::ssize(*sizes) != count)) return absl::OkStatus();
    operands.push_back(*std::move(sizes));
  }
  ValueInfo::Elements results;
  for (int64_t i = 0; i < count; ++i) {
    ValueInfo::Elements here;
    for (const auto& operand : operands) here.push_back(operand[operand.size() == 1 ? 0 : i]);
    results.push_back(rule(here));
  }
  return ctx.set_output_sizes(0, results);
}

std::optional<int> Elementwise::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  return ctx.BroadcastBatchAxis();
}

std::optional<simd::Activation> Elementwise::AsActivation(const NodeInfo& /*node*/) const {
  return std::nullopt;
}

Kernel Elementwise::InPlace(Kernel kernel, const NodeInfo& node) {
  const ValueInfo& output = node.output(0);
  for (int i = 0; i < node.num_inputs() && output.dtype != DType::kString; ++i) {
    if (node.has_input(i) && node.input(i).dtype == output.dtype &&
        node.input(i).size() == output.size()) {
      kernel.overwritable_inputs |= uint32_t{1} << i;
    }
  }
  return kernel;
}

std::optional<simd::Activation> ActivationOf(const Node& node, const Graph& graph) {
  const auto* op = node.As<Elementwise>();
  if (op == nullptr || graph.values[node.inputs[0]].dtype != DType::kFloat32) return std::nullopt;
  absl::InlinedVector<const ValueInfo*, 3> inputs;
  for (const ValueId id : node.inputs)
    inputs.push_back(id == kNoValue ? nullptr : &graph.values[id]);
  return op->AsActivation(NodeInfo(inputs, {}));
}

OperatorPtr MakeActivationOperator(const simd::Activation& activation) {
  return std::make_shared<ActivationOperator>(activation);
}

Kernel ActivationKernel(const simd::Activation& activation) {
  Kernel kernel = [activation](RunContext& run) {
    const float* in = run.input<float>(0);
    float* out = run.output<float>(0);
    const int64_t grain = activation.is_clamp() ? kElementGrain : kElementGrain / 4;
    simd::ForShares(run.parallel(), run.input_tensor(0).size(), grain,
                    [&](int64_t begin, int64_t end, int) {
                      simd::Activate(activation, in + begin, end - begin, out + begin);
                    });
    return absl::OkStatus();
  };
  kernel.overwritable_inputs = 1;
  return kernel;
}

OperatorPtr AlignedAtAxis(int64_t axis, OperatorPtr op) {
  return std::make_shared<Aligned>(axis, std::move(op));
}

OperatorPtr WithLegacyBroadcast(NodeReader& node, OperatorPtr op) {
  if (node.version() >= 7) return op;
  const bool aligned = node.Bool("broadcast", false) && node.Has("axis");
  const int64_t axis = node.Int("axis", 0);
  return aligned ? AlignedAtAxis(axis, std::move(op)) : op;
}

}  // namespace onnxd
