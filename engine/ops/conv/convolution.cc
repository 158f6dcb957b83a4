#include "engine/ops/conv/convolution.h"

#include <algorithm>

#include "engine/kernels/common/scratch.h"
#include "engine/kernels/conv/grouped.h"
#include "engine/kernels/conv/winograd.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/weights/packing_scope.h"

namespace onnxd {
namespace {

// The kernels are channels-last, so a node in NCHW layout works on transposed copies.
struct Scratch {
  Scratch(const simd::Filter& filter, const simd::ConvShape& shape, int workers, int64_t in_size,
          int64_t out_size, std::byte* memory)
      : layout(memory),
        in(layout.Take<float>(in_size)),
        out(layout.Take<float>(out_size)),
        rest(layout.Take<std::byte>(filter.ScratchBytes(shape, workers))) {}

  simd::ScratchLayout layout;
  float* in;
  float* out;
  std::byte* rest;
};

void RunChannelsFirst(const simd::Filter& filter, const simd::ConvShape& shape,
                      simd::ConvOperands operands, RunContext& run) {
  const Tensor& x = run.input_tensor(Convolution::kImage);
  Tensor& y = run.output_tensor(0);
  Parallel& parallel = run.parallel();
  const Scratch scratch(filter, shape, parallel.workers(), x.size(), y.size(), operands.scratch);
  const simd::ConvOperands asked = operands;
  operands = {scratch.in, scratch.out, asked.bias, nullptr, {}, scratch.rest};
  simd::Transpose(x.dtype(), asked.in, x.shape(), ToChannelsLast(x.rank()), scratch.in, parallel);
  filter.Run(shape, operands, parallel);
  const Shape result = ImageShape::Of(y.shape(), Layout::kChannelsFirst).In(Layout::kChannelsLast);
  simd::Transpose(y.dtype(), scratch.out, result, ToChannelsFirst(y.rank()), asked.out, parallel);
  if (asked.residual != nullptr) {
    std::transform(asked.out, asked.out + y.size(), asked.residual, asked.out, std::plus());
  }
  simd::Activate(asked.activation, asked.out, y.size(), asked.out);
}

int64_t ScratchBytes(const simd::Filter& filter, const simd::ConvShape& shape, Layout layout,
                     int workers, int64_t in_size, int64_t out_size) {
  if (layout == Layout::kChannelsLast) return filter.ScratchBytes(shape, workers);
  return Scratch(filter, shape, workers, in_size, out_size, nullptr).layout.bytes();
}

absl::Status RunFilter(const simd::Filter& filter, const simd::ConvShape& shape,
                       const Convolution::Options& options, std::byte* scratch, RunContext& run) {
  std::atomic<bool> saw_non_finite = false;
  const simd::ConvOperands operands = {.in = run.input<float>(Convolution::kImage),
                                       .out = run.output<float>(0),
                                       .bias = run.input<float>(Convolution::kBias),
                                       .residual = run.input<float>(Convolution::kResidual),
                                       .activation = options.activation,
                                       .scratch = scratch,
                                       .saw_non_finite = &saw_non_finite};
  if (options.layout == Layout::kChannelsLast) {
    filter.Run(shape, operands, run.parallel());
    if (saw_non_finite) RETURN_IF_ERROR(filter.RunNonFinite(shape, operands, run.parallel()));
  } else {
    RunChannelsFirst(filter, shape, operands, run);
  }
  return run.CheckInterrupt();
}

}  // namespace

Convolution::Options Convolution::Options::Read(NodeReader& node) {
  Options options = {.window = Window::Read(node), .groups = node.Int("group", 1)};
  if (options.groups < 1) {
    node.Refuse(Invalid("group must be at least 1, but is %d", options.groups));
  }
  return options;
}

simd::ConvWeights Convolution::SizesOf(Dims weights) const {
  const int64_t shared = weights[0] / options_.groups;
  return {.groups = options_.groups,
          .inputs = options_.transposed ? shared : weights[1],
          .outputs = options_.transposed ? weights[1] : shared,
          .taps = ElementCount(weights.subspan(2))};
}

bool Convolution::IsDepthwise(Dims weights) const {
  return !options_.transposed && options_.groups > 1 && weights[0] == options_.groups &&
         weights[1] == 1 && weights.size() <= 4;
}

simd::FilterOr Convolution::Pack(const Tensor& weights) const {
  simd::ConvWeights sizes = SizesOf(weights.shape());
  sizes.data = weights.data<float>();
  if (options_.transposed) return simd::PackTransposed(sizes);
  if (IsDepthwise(weights.shape())) return simd::PackDepthwise(sizes);
  if (weights.rank() == 4 && weights.dim(2) == 3 && simd::HasNarrowGroups(sizes)) {
    return simd::PackNarrowGroups(sizes);
  }
  if (options_.winograd_tile != 0) {
    const Shape& strides = options_.window.strides;
    return simd::PackWinograd(sizes, options_.winograd_tile, strides.empty() ? 1 : strides[0]);
  }
  return simd::PackDirect(sizes);
}

absl::StatusOr<simd::WindowAxes> Convolution::Slide(Dims image, Dims weights) const {
  const Shape spatial = ImageShape::Of(image, options_.layout).spatial;
  return options_.transposed ? options_.window.SlideTransposed(spatial, weights.subspan(2))
                             : options_.window.Slide(spatial, weights.subspan(2));
}

absl::StatusOr<ImageShape> Convolution::OutputShape(Dims image, Dims weights) const {
  if (weights.size() != image.size()) {
    return Invalid("the weights need rank %d, like the input, but have rank %d", image.size(),
                   weights.size());
  }
  const int64_t groups = options_.groups;
  if (IsKnown(weights[0]) && weights[0] % groups != 0) {
    return Invalid("the weights' first size must be a multiple of group (%d), but is %d", groups,
                   weights[0]);
  }
  const ImageShape x = ImageShape::Of(image, options_.layout);
  const int64_t grouped = MultiplySizes(weights[1], groups);
  const int64_t in_channels = options_.transposed ? weights[0] : grouped;
  if (SurelyDiffer(x.channels, in_channels)) {
    return Invalid("the weights expect %d input channels (group is %d), but the input has %d",
                   in_channels, groups, x.channels);
  }
  ASSIGN_OR_RETURN(const simd::WindowAxes axes, Slide(image, weights));
  return ImageShape{x.batch, options_.transposed ? grouped : weights[0], OutputSizes(axes)};
}

simd::ConvShape Convolution::GeometryOf(Dims image, Dims weights) const {
  return {image[0], *Slide(image, weights)};
}

absl::Status Convolution::Infer(InferContext& ctx) const {
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    if (ctx.has_input(i) && ctx.input(i).dtype != DType::kFloat32) {
      return Invalid("input %d must be float32, but is %v", i, ctx.input(i).dtype);
    }
  }
  return InferShapes(ctx);
}

absl::Status Convolution::InferShapes(InferContext& ctx) const {
  RETURN_IF_ERROR(CheckIsImage(ctx.input(kImage)));
  ASSIGN_OR_RETURN(const ImageShape y,
                   OutputShape(ctx.input(kImage).shape, ctx.input(kWeights).shape));
  const Shape shape = y.In(options_.layout);
  RETURN_IF_ERROR(CheckInputShape(ctx, kBias, "the bias", Shape{y.channels}));
  RETURN_IF_ERROR(CheckInputShape(ctx, kResidual, "the addend", shape));
  ctx.set_output_shape(0, shape);
  return absl::OkStatus();
}

Kernel Convolution::Prepare(const PrepareContext& ctx) const {
  const simd::ConvShape shape = GeometryOf(ctx.input(kImage).shape, ctx.input(kWeights).shape);
  if (filter_ == nullptr) {
    return [this, shape](RunContext& run) { return RunUnplanned(shape, run); };
  }
  Kernel kernel = [this, shape](RunContext& run) {
    return RunFilter(*filter_, shape, options_, run.scratch(), run);
  };
  kernel.scratch_bytes = ScratchBytes(*filter_, shape, options_.layout, ctx.workers(),
                                      ctx.input(kImage).size(), ctx.output(0).size());
  const bool in_place = ctx.has_input(kResidual) && options_.layout == Layout::kChannelsLast &&
                        filter_->AddsInPlace();
  return in_place ? std::move(kernel).MayOverwrite(kResidual) : std::move(kernel);
}

// Weights that are computed during the run are packed during the run.
absl::Status Convolution::RunUnplanned(const simd::ConvShape& shape, RunContext& run) const {
  ASSIGN_OR_RETURN(const auto filter, Pack(run.input_tensor(kWeights)));
  ASSIGN_OR_RETURN(
      const Buffer scratch,
      Buffer::Allocate(ScratchBytes(*filter, shape, options_.layout, run.parallel().workers(),
                                    run.input_tensor(kImage).size(), run.output_tensor(0).size())));
  return RunFilter(*filter, shape, options_, scratch.data(), run);
}

absl::StatusOr<Binding> Convolution::BindConstants(const NodeInfo& node) const {
  const Tensor* weights = node.constant(kWeights);
  // Infer has not seen the weights if the image's rank is unknown.
  if (weights == nullptr || weights->rank() < 3 || weights->size() == 0 ||
      weights->dtype() != DType::kFloat32 || weights->dim(0) % options_.groups != 0) {
    return Binding();
  }
  // Everything that Pack reads.
  std::vector<int64_t> layout = {options_.groups, options_.transposed ? 1 : 0,
                                 options_.winograd_tile,
                                 options_.window.strides.empty() ? 1 : options_.window.strides[0]};
  layout.insert(layout.end(), weights->shape().begin(), weights->shape().end());
  ASSIGN_OR_RETURN(auto filter, PackingScope::PackOnce<std::shared_ptr<const simd::Filter>>(
                                    weights->data(), layout, [&] { return Pack(*weights); }));
  return Binding{std::make_shared<Convolution>(options_, std::move(filter)), {kWeights}};
}

std::optional<int> Convolution::BatchAxis(const BatchContext& ctx, int) const {
  if (!ctx.has_input(kResidual)) return BatchAxisOfImages(ctx);
  const bool apart = ctx.batch_axis(kImage) == 0 && ctx.batch_axis(kResidual) == 0 &&
                     ctx.batch_axis(kWeights) == BatchContext::kNoBatchAxis &&
                     ctx.batch_axis(kBias) == BatchContext::kNoBatchAxis;
  return apart ? std::optional(0) : std::nullopt;
}

double Convolution::Flops(const NodeInfo& node) const {
  const ValueInfo& once_per_filter = options_.transposed ? node.input(kImage) : node.output(0);
  return 2.0 * once_per_filter.size() * ElementCount(Dims(node.input(kWeights).shape).subspan(1));
}

OperatorPtr Convolution::InChannelsLast(const NodeInfo& node) const {
  const ValueInfo& weights = node.input(kWeights);
  if (options_.layout == Layout::kChannelsLast || !weights.has_rank) return nullptr;
  // The depthwise kernel takes no residual.
  const bool may_be_depthwise = options_.groups > 1 && !SurelyDiffer(weights.dim(1), 1);
  if (node.has_input(kResidual) && may_be_depthwise) return nullptr;
  Options options = options_;
  options.layout = Layout::kChannelsLast;
  return std::make_shared<Convolution>(std::move(options));
}

}  // namespace onnxd
