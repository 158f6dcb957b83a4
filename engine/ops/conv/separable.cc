#include "engine/ops/conv/separable.h"
#include "engine/ops/common/input_shapes.h"

#include <algorithm>

namespace onnxd {

OperatorOr SeparableConvolution::Make(const std::optional<Part>& expand, const Part& depthwise,
                                      const std::optional<Part>& project) {
  auto op = std::make_shared<SeparableConvolution>(depthwise);
  simd::SeparableConv& kernel = op->kernel_;
  kernel.channels = depthwise.weights.dim(0);
  kernel.in_channels = expand ? expand->weights.dim(1) : kernel.channels;
  kernel.out_channels = project ? project->weights.dim(0) : kernel.channels;
  ASSIGN_OR_RETURN(kernel.depthwise, op->StageOf(depthwise));
  if (expand) {
    ASSIGN_OR_RETURN(kernel.expand, op->StageOf(*expand));
  }
  if (project) {
    ASSIGN_OR_RETURN(kernel.project, op->StageOf(*project));
  }
  return op;
}

absl::StatusOr<simd::SeparableConv::Stage> SeparableConvolution::StageOf(const Part& part) {
  ASSIGN_OR_RETURN(auto filter, Convolution(part.options).Pack(part.weights));
  biases_.push_back(part.bias);
  return simd::SeparableConv::Stage{std::move(filter), part.bias.data<float>(),
                                    part.options.activation};
}

absl::Status SeparableConvolution::Infer(InferContext& ctx) const {
  Shape wide = ctx.input(0).shape;
  if (wide.size() != 4 || SurelyDiffer(wide[3], kernel_.in_channels)) {
    return Invalid("the weights expect an image of %d channels", kernel_.in_channels);
  }
  wide[3] = kernel_.channels;
  ASSIGN_OR_RETURN(ImageShape y, depthwise_.OutputShape(wide, weights_shape_));
  y.channels = kernel_.out_channels;
  const Shape shape = y.In(Layout::kChannelsLast);
  RETURN_IF_ERROR(CheckInputShape(ctx, 1, "the addend", shape));
  ctx.set_output_shape(0, shape);
  return absl::OkStatus();
}

Kernel SeparableConvolution::Prepare(const PrepareContext& ctx) const {
  const simd::ConvShape shape = depthwise_.GeometryOf(ctx.input(0).shape, weights_shape_);
  Kernel kernel = [this, shape](RunContext& run) {
    kernel_.Run(shape,
                {.in = run.input<float>(0),
                 .out = run.output<float>(0),
                 .residual = run.input<float>(1),
                 .scratch = run.scratch()},
                run.parallel());
    return run.CheckInterrupt();
  };
  kernel.scratch_bytes = kernel_.ScratchBytes(shape, ctx.workers());
  return kernel;
}

std::optional<int> SeparableConvolution::BatchAxis(const BatchContext& ctx, int) const {
  const bool apart = ctx.batch_axis(0) == 0 && (!ctx.has_input(1) || ctx.batch_axis(1) == 0);
  return apart ? std::optional(0) : std::nullopt;
}

double SeparableConvolution::Flops(const NodeInfo& node) const {
  const double per_channel = (kernel_.expand.filter ? node.input(0).size() : 0) +
                             (kernel_.project.filter ? node.output(0).size() : 0) +
                             static_cast<double>(node.output(0).size()) / kernel_.out_channels *
                                 weights_shape_[2] * weights_shape_[3];
  return 2 * per_channel * kernel_.channels;
}

}  // namespace onnxd
