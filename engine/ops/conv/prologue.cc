#include "engine/ops/conv/prologue.h"

#include "absl/container/inlined_vector.h"
#include "engine/kernels/conv/prologue.h"
#include "engine/ops/common/input_shapes.h"

namespace onnxd {

OperatorOr PrologueConvolution::Make(Prologue prologue, const Convolution::Options& options,
                                     const Tensor& weights, const Tensor& bias) {
  auto op = std::make_shared<PrologueConvolution>(std::move(prologue));
  op->in_channels_ = weights.dim(1);
  op->out_channels_ = weights.dim(0);
  op->bias_ = bias;
  op->activation_ = options.activation;
  ASSIGN_OR_RETURN(op->filter_, Convolution(options).Pack(weights));
  return op;
}

absl::Status PrologueConvolution::Infer(InferContext& ctx) const {
  Shape shape = ctx.input(0).shape;
  if (shape.size() != 4) return Invalid("the input must have rank 4, but has %d", shape.size());
  for (int i = 0; i < residual_input(); ++i) {
    shape[3] = prologue_.parts[i];
    RETURN_IF_ERROR(CheckInputShape(ctx, i, "a concatenated image", shape));
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size = ctx.input(i).dim(axis);
      if (IsKnown(size) || shape[axis] == kUnknown) shape[axis] = size;
    }
  }
  RETURN_IF_ERROR(
      CheckInputShape(ctx, gate_input(), "the gate", Shape{shape[0], 1, 1, in_channels_}));
  shape[3] = out_channels_;
  RETURN_IF_ERROR(CheckInputShape(ctx, residual_input(), "the addend", shape));
  ctx.set_output_shape(0, shape);
  return absl::OkStatus();
}

Kernel PrologueConvolution::Prepare(const PrepareContext& ctx) const {
  const ValueInfo& y = ctx.output(0);
  const simd::PointwiseShape shape = {y.dim(0), y.dim(1) * y.dim(2), in_channels_, out_channels_};
  Kernel kernel = [this, shape](RunContext& run) {
    absl::InlinedVector<simd::ConvPrologue::Part, 32> parts;
    for (int i = 0; i < residual_input(); ++i) {
      parts.push_back({run.input<float>(i), prologue_.parts[i]});
    }
    const auto* gate = run.input<float>(gate_input());
    const bool is_affine = !prologue_.scale.empty();
    simd::RunWithPrologue({.parts = parts,
                           .scale = is_affine ? prologue_.scale.data() : gate,
                           .shift = is_affine ? prologue_.shift.data() : nullptr,
                           .scales_each_image = gate != nullptr,
                           .activation = prologue_.activation},
                          *filter_, shape,
                          {.out = run.output<float>(0),
                           .bias = bias_.data<float>(),
                           .residual = run.input<float>(residual_input()),
                           .activation = activation_,
                           .scratch = run.scratch()},
                          run.parallel());
    return run.CheckInterrupt();
  };
  kernel.scratch_bytes = simd::PrologueScratchBytes(shape, ctx.workers());
  // Kernel::overwritable_inputs has 32 bits.
  const bool in_place = ctx.has_input(residual_input()) && residual_input() < 32;
  return in_place ? std::move(kernel).MayOverwrite(residual_input()) : std::move(kernel);
}

std::optional<int> PrologueConvolution::BatchAxis(const BatchContext& ctx, int) const {
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    if (ctx.has_input(i) && ctx.batch_axis(i) != 0) return std::nullopt;
  }
  return 0;
}

double PrologueConvolution::Flops(const NodeInfo& node) const {
  return 2.0 * node.output(0).size() * in_channels_;
}

}  // namespace onnxd
