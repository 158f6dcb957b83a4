#include "engine/ops/quantized/int8_convolution.h"

#include "engine/kernels/common/scratch.h"
#include "engine/kernels/int8/im2col.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/ops/quantized/linear_quantizer.h"

namespace onnxd {
namespace {

using enum Role;

// The kernel is channels-last, so a node in NCHW layout works on transposed copies.
struct Copies {
  Copies(bool needed, int64_t in_bytes, int64_t out_bytes, std::byte* memory)
      : layout(memory),
        image(layout.Take<uint8_t>(needed ? in_bytes : 0)),
        addend(layout.Take<std::byte>(needed ? out_bytes : 0)),
        output(layout.Take<std::byte>(needed ? out_bytes : 0)) {}

  simd::ScratchLayout layout;
  uint8_t* image;
  std::byte* addend;
  std::byte* output;
};

void MoveChannelsLast(const Tensor& tensor, void* to, Parallel& parallel) {
  if (tensor.size() == 0) return;
  simd::Transpose(tensor.dtype(), tensor.data(), tensor.shape(), ToChannelsLast(tensor.rank()), to,
                  parallel);
}

}  // namespace

OperatorPtr Int8Convolution::WithForm(const MatMulForm& form) const {
  return std::make_shared<Int8Convolution>(form, geometry_.options());
}

DType Int8Convolution::OutputType(const NodeInfo& node, int /*output*/) const {
  return form_.OutputType(node);
}

absl::Status Int8Convolution::Infer(InferContext& ctx) const {
  const ValueInfo& x = ctx.input(form_[kA]);
  RETURN_IF_ERROR(CheckIsImage(x));
  ASSIGN_OR_RETURN(const ImageShape y, geometry_.OutputShape(x.shape, ctx.input(form_[kB]).shape));
  const Shape shape = y.In(geometry_.options().layout);
  RETURN_IF_ERROR(form_.Check(ctx, shape, Shape{y.channels}, {}));
  ctx.set_output_shape(0, shape);
  return absl::OkStatus();
}

absl::StatusOr<Int8Convolution::Filters> Int8Convolution::Pack(const Tensor& weights,
                                                               simd::Int8Spread a) const {
  const simd::ConvWeights sizes = geometry_.SizesOf(weights.shape());
  const bool is_signed = weights.dtype() == DType::kInt8;
  Filters filters;
  if (geometry_.IsDepthwise(weights.shape())) {
    ASSIGN_OR_RETURN(filters.emplace_back(),
                     simd::PackedInt8::PackDepthwise({weights.data<uint8_t>(), is_signed,
                                                      sizes.taps, sizes.groups, 1, sizes.taps}));
    return filters;
  }
  ASSIGN_OR_RETURN(const Buffer moved, Buffer::Allocate(weights.size()));
  Serial serial;
  MoveChannelsLast(weights, moved.data(), serial);
  const int64_t k = sizes.taps * sizes.inputs;
  for (int64_t group = 0; group < sizes.groups; ++group) {
    const uint8_t* data = moved.data<uint8_t>() + group * sizes.outputs * k;
    const simd::Int8Matrix matrix = {data, is_signed, k, sizes.outputs, 1, k};
    ASSIGN_OR_RETURN(filters.emplace_back(), simd::PackedInt8::Pack(matrix, a));
    if (geometry_.options().winograd_tile != 0) {
      ASSIGN_OR_RETURN(filters.back().winograd, simd::PackInt8Winograd(matrix));
    }
  }
  return filters;
}

absl::Status Int8Convolution::Run(const simd::ConvShape& shape, RunContext& run) const {
  Filters unbound;
  if (filters_ == nullptr) {
    ASSIGN_OR_RETURN(unbound, Pack(run.input_tensor(form_[kB]), simd::Int8Spread::kAny));
  }
  const Filters& filters = filters_ != nullptr ? *filters_ : unbound;
  const Tensor& x = run.input_tensor(form_[kA]);
  Tensor& y = run.output_tensor(0);
  Parallel& parallel = run.parallel();
  const Copies copies(!channels_last(), x.size(), y.byte_size(), run.scratch());
  if (!channels_last()) {
    MoveChannelsLast(x, copies.image, parallel);
    if (run.has_input(form_[kAddend])) {
      MoveChannelsLast(run.input_tensor(form_[kAddend]), copies.addend, parallel);
    }
  }
  const uint8_t* image = channels_last() ? x.data<uint8_t>() : copies.image;
  const int channel_axis = channels_last() ? -1 : 1;
  const int64_t channels = x.dim(channel_axis) / std::ssize(filters);

  for (int64_t group = 0; group < std::ssize(filters); ++group) {
    const int64_t column = group * filters[group].columns;
    simd::Int8GemmArgs args = form_.Arguments(run, {.column = column, .output = column});
    args.rows = shape.out_pixels();
    args.a = image + group * channels;
    args.a_stride = x.dim(channel_axis);
    args.b = &filters[group];
    args.c_stride = y.dim(channel_axis);
    if (!channels_last()) {
      const int64_t offset = column * ElementSize(y.dtype());
      args.c = copies.output + offset;
      if (args.epilogue.addend != nullptr) args.epilogue.addend = copies.addend + offset;
    }
    const simd::Int8Images images = {args.a, image + x.size(), args.a_stride, channels,
                                     static_cast<uint8_t>(args.a_quantization.zero_point)};
    args.axes = shape.axes;
    if (args.b->depthwise) {
      args.locate = [&](int64_t first, int64_t count, const uint8_t** to, int64_t stride) {
        simd::LocatePatches(images, shape.axes, first, count, to, stride);
      };
    } else if (!shape.is_pointwise()) {
      args.gather = [&](int64_t first, int64_t count, uint8_t* to, int64_t stride) {
        simd::GatherPatches(images, shape.axes, first, count, to, stride);
      };
    }
    simd::Int8Gemm(args, run.scratch() + copies.layout.bytes(), parallel);
    RETURN_IF_ERROR(run.CheckInterrupt());
  }
  if (channels_last()) return absl::OkStatus();
  const Shape moved = ImageShape::Of(y.shape(), Layout::kChannelsFirst).In(Layout::kChannelsLast);
  simd::Transpose(y.dtype(), copies.output, moved, ToChannelsFirst(y.rank()), y.mutable_data(),
                  parallel);
  return absl::OkStatus();
}

Kernel Int8Convolution::Prepare(const PrepareContext& ctx) const {
  const ValueInfo& x = ctx.input(form_[kA]);
  const ValueInfo& y = ctx.output(0);
  const Shape& weights = ctx.input(form_[kB]).shape;
  const simd::ConvWeights sizes = geometry_.SizesOf(weights);
  const simd::ConvShape shape = geometry_.GeometryOf(x.shape, weights);
  simd::Int8GemmShape gemm =
      geometry_.IsDepthwise(weights)
          ? simd::Int8GemmShape{shape.out_pixels(), sizes.taps, sizes.groups, true}
          : simd::Int8GemmShape{shape.out_pixels(), sizes.taps * sizes.inputs, sizes.outputs};
  if (geometry_.options().winograd_tile != 0) {
    gemm.winograd_tiles =
        simd::CountWinogradTiles(shape.batch, shape.axes[0].output, shape.axes[1].output);
  }
  const Copies copies(!channels_last(), x.size(), y.size() * ElementSize(y.dtype), nullptr);
  Kernel kernel([this, shape](RunContext& run) { return Run(shape, run); });
  kernel.scratch_bytes = copies.layout.bytes() + simd::Int8GemmScratchBytes(gemm, ctx.workers());
  // The epilogue reads each part of the addend just before it writes that part of the output. With
  // other widths, its masked loads would wait for the stores of the row before.
  const bool in_place = channels_last() && ctx.has_input(form_[kAddend]) && gemm.columns % 64 == 0;
  return in_place ? std::move(kernel).MayOverwrite(form_[kAddend]) : std::move(kernel);
}

absl::StatusOr<Binding> Int8Convolution::BindConstants(const NodeInfo& node) const {
  const Tensor* weights = node.constant(form_[kB]);
  // Infer has not seen the weights if the image's rank is unknown.
  if (weights == nullptr || weights->size() == 0 || weights->rank() < 3 ||
      !kInt8Types.contains(weights->dtype()) || weights->dim(0) % geometry_.options().groups != 0) {
    return Binding{};
  }
  // Raw pixels also have a zero point near the bottom, but unlike a ReLU's outputs they use the
  // whole range. An input with up to 4 channels is taken to be pixels.
  const bool reads_pixels = weights->dim(1) <= 4;
  ASSIGN_OR_RETURN(Filters filters,
                   Pack(*weights, reads_pixels ? simd::Int8Spread::kAny : form_.SpreadOfA(node)));
  auto bound = std::make_shared<Int8Convolution>(*this);
  bound->filters_ = std::make_shared<Filters>(std::move(filters));
  return Binding{bound, {form_[kB]}};
}

std::optional<int> Int8Convolution::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  return ctx.batch_axis(form_[kA]) == 0 && form_.KeepsSamplesApart(ctx, 0) ? std::optional(0)
                                                                           : std::nullopt;
}

double Int8Convolution::Flops(const NodeInfo& node) const {
  return 2.0 * node.output(0).size() * ElementCount(Dims(node.input(form_[kB]).shape).subspan(1));
}

OperatorPtr Int8Convolution::InChannelsLast(const NodeInfo& /*node*/) const {
  if (channels_last()) return nullptr;
  Convolution::Options options = geometry_.options();
  options.layout = Layout::kChannelsLast;
  return std::make_shared<Int8Convolution>(form_, std::move(options));
}

bool Int8Convolution::IsImageInput(int input) const {
  return input == form_[kA] || input == form_[kAddend];
}

}  // namespace onnxd
