// DeformConv and Col2Im, which both work on the im2col matrix of an image.
#include <algorithm>

#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/conv/convolution.h"
#include "engine/ops/image/interpolation.h"

namespace onnxd {
namespace {

using simd::WindowAxes;
using simd::WindowAxis;

// The image coordinates of one kernel tap of one window. Both arguments are flat indices.
Shape PlaceOf(const WindowAxes& axes, int64_t window, int64_t tap) {
  Shape place(axes.size());
  for (size_t i = axes.size(); i-- > 0; window /= axes[i].output, tap /= axes[i].kernel) {
    place[i] = axes[i].start(window % axes[i].output) + tap % axes[i].kernel * axes[i].dilation;
  }
  return place;
}

// The sampled windows are the columns of B, and the weights are read in place as A, so the GEMM's
// result comes out in NCHW layout.
class DeformConv final : public Operator {
 public:
  enum Input : uint8_t { kImage, kWeights, kOffset, kBias, kMask };

  DeformConv(Convolution::Options options, int64_t offset_groups)
      : plain_(std::move(options)), offset_groups_(offset_groups) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(kImage);
    const Shape& weights = ctx.input(kWeights).shape;
    RETURN_IF_ERROR(CheckIsImage(x));
    RETURN_IF_ERROR(Stencil::CheckAxes(x.rank() - 2));
    ASSIGN_OR_RETURN(const ImageShape y, plain_.OutputShape(x.shape, weights));
    if (IsKnown(x.dim(1)) && x.dim(1) % offset_groups_ != 0) {
      return Invalid("offset_group must divide the %d channels, but is %d", x.dim(1),
                     offset_groups_);
    }
    ImageShape points = y;
    points.channels = MultiplySizes(offset_groups_, ElementCount(Dims(weights).subspan(2)));
    RETURN_IF_ERROR(CheckInputShape(ctx, kMask, "mask", points.In(Layout::kChannelsFirst)));
    points.channels = MultiplySizes(points.channels, x.rank() - 2);
    RETURN_IF_ERROR(CheckInputShape(ctx, kOffset, "offset", points.In(Layout::kChannelsFirst)));
    RETURN_IF_ERROR(CheckInputShape(ctx, kBias, "the bias", Shape{y.channels}));
    ctx.set_output_shape(0, y.In(Layout::kChannelsFirst));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Shape& weights = ctx.input(kWeights).shape;
    const simd::ConvShape shape = plain_.GeometryOf(ctx.input(kImage).shape, weights);
    const simd::ConvWeights sizes = plain_.SizesOf(weights);
    const int64_t blocks = CeilDiv(Product(shape.axes, &WindowAxis::output), kWindows);
    const int64_t bytes = Scratch(sizes, nullptr).layout.bytes();
    const int64_t parts = shape.batch * blocks;
    Kernel kernel = [=, this](RunContext& run) {
      simd::RunParts(run.parallel(), parts, true, run.scratch(), bytes,
                     [&](int64_t part, std::byte* memory, Parallel& /*within*/) {
                       RunBlock(shape.axes, sizes, part / blocks, part % blocks * kWindows,
                                Scratch(sizes, memory), run);
                     });
      return run.CheckInterrupt();
    };
    return std::move(kernel).WithScratch(
        simd::PartsScratchBytes(ctx.workers(), parts, true, bytes));
  }

  double Flops(const NodeInfo& node) const override { return plain_.Flops(node); }

 private:
  static constexpr int64_t kWindows = 64;

  struct Scratch {
    Scratch(const simd::ConvWeights& sizes, std::byte* memory)
        : layout(memory),
          columns(layout.Take<float>(sizes.in_channels() * sizes.taps * kWindows)),
          packed(layout.Take<float>(simd::PackedSize(sizes.inputs * sizes.taps, kWindows))) {}

    simd::ScratchLayout layout;
    // [channels, taps, kWindows]
    float* columns;
    float* packed;
  };

  void SampleWindow(const WindowAxes& axes, const simd::ConvWeights& sizes, int64_t image,
                    int64_t window, float* column, const RunContext& run) const {
    const int64_t pixels = Product(axes, &WindowAxis::input);
    const int64_t windows = Product(axes, &WindowAxis::output);
    const int64_t channels = sizes.in_channels() / offset_groups_;
    const float* in = run.input<float>(kImage) + image * sizes.in_channels() * pixels;
    for (int64_t i = 0; i < offset_groups_ * sizes.taps; ++i) {
      const int64_t tap = i % sizes.taps;
      const int64_t point = image * offset_groups_ * sizes.taps + i;
      const float* offset = run.input<float>(kOffset) + point * std::ssize(axes) * windows + window;
      const Shape place = PlaceOf(axes, window, tap);
      Stencil stencil;
      for (size_t a = 0; a < axes.size(); ++a) {
        stencil.Spread(Stencil::Linear(static_cast<float>(place[a]) + offset[a * windows]),
                       axes[a].input);
      }
      const float mask =
          run.has_input(kMask) ? run.input<float>(kMask)[point * windows + window] : 1;
      for (int64_t c = i / sizes.taps * channels, end = c + channels; c < end; ++c) {
        column[(c * sizes.taps + tap) * kWindows] = mask * stencil.Read(in + c * pixels);
      }
    }
  }

  void RunBlock(const WindowAxes& axes, const simd::ConvWeights& sizes, int64_t image,
                int64_t first, const Scratch& scratch, RunContext& run) const {
    const int64_t windows = Product(axes, &WindowAxis::output);
    const int64_t count = std::min(kWindows, windows - first);
    for (int64_t i = 0; i < count; ++i) {
      SampleWindow(axes, sizes, image, first + i, scratch.columns + i, run);
    }
    float* out = run.output<float>(0) + image * sizes.out_channels() * windows + first;
    for (int64_t c = 0; c < sizes.out_channels(); ++c) {
      std::fill_n(out + c * windows, count, run.has_input(kBias) ? run.input<float>(kBias)[c] : 0);
    }
    const int64_t depth = sizes.inputs * sizes.taps;
    for (int64_t group = 0; group < sizes.groups; ++group, out += sizes.outputs * windows) {
      const simd::MatrixB columns = {scratch.columns + group * depth * kWindows, depth, count,
                                     kWindows, 1};
      simd::Gemm({sizes.outputs,
                  run.input<float>(kWeights) + group * sizes.outputs * depth,
                  depth,
                  simd::PackB(columns, scratch.packed),
                  out,
                  windows,
                  {.residual = out, .residual_stride = windows}});
    }
  }

  // The same convolution without offsets, used for shape inference.
  Convolution plain_;
  int64_t offset_groups_;
};

OperatorOr MakeDeformConv(NodeReader& node) {
  Convolution::Options options = {.window = Window::Read(node), .groups = node.Int("group")};
  const int64_t offset_groups = node.Int("offset_group");
  if (options.groups < 1 || offset_groups < 1) {
    return Invalid("group and offset_group must be at least 1, but are %d and %d", options.groups,
                   offset_groups);
  }
  return std::make_shared<DeformConv>(std::move(options), offset_groups);
}

class Col2Im final : public Operator {
 public:
  using Types = TypeList<float, double, int32_t, int64_t>;

  explicit Col2Im(Window window) : window_(std::move(window)) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    if (x.rank() != 3) return Invalid("the input needs rank 3, but has rank %d", x.rank());
    ASSIGN_OR_RETURN(const Shape image, SizesIn(ctx.input(1), "image_shape"));
    ASSIGN_OR_RETURN(const Shape block, SizesIn(ctx.input(2), "block_shape"));
    if (image.empty() || block.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const WindowAxes axes, window_.Slide(image, block));
    const int64_t taps = ElementCount(block);
    const int64_t windows = ElementCount(OutputSizes(axes));
    const bool known = IsKnown(taps) && IsKnown(x.dim(1));
    if ((known && x.dim(1) % taps != 0) || SurelyDiffer(windows, x.dim(2))) {
      return Invalid("the input must be [N, channels * %d, %d], but is %s", taps, windows,
                     ShapeString(x.shape));
    }
    const ImageShape y = {x.dim(0), known ? x.dim(1) / taps : kUnknown, image};
    ctx.set_output_shape(0, y.In(Layout::kChannelsFirst));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const WindowAxes axes = *window_.Slide(*SizesIn(ctx.input(1), ""), *SizesIn(ctx.input(2), ""));
    return Types::Visit(ctx.input(0).dtype, [&]<typename T>() -> Kernel {
      return [axes](RunContext& run) {
        Accumulate<T>(axes, run.input<T>(0), run.output_tensor(0).mutable_values<T>(),
                      WorkMeter(run.parallel()));
        return absl::OkStatus();
      };
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int) const override {
    return BatchAxisOfImages(ctx);
  }

 private:
  // Returns an empty list while the number of spatial axes is unknown.
  static absl::StatusOr<Shape> SizesIn(const ValueInfo& input, std::string_view name) {
    if (input.size() == 0 || input.size() > ValueInfo::kMaxSizes) {
      return Invalid("%s needs one value for each spatial axis, but has %d", name, input.size());
    }
    Shape sizes;
    for (const ValueInfo::Element size : input.Sizes().value_or(ValueInfo::Elements())) {
      if (size.known && (size.value < 0 || size.value > kMaxElements)) {
        return Invalid("%s must be in [0, %d], but holds %d", name, kMaxElements, size.value);
      }
      sizes.push_back(size.value);
    }
    return sizes;
  }

  template <typename T>
  static void Accumulate(const WindowAxes& axes, const T* in, std::span<T> out, WorkMeter meter) {
    const int64_t pixels = Product(axes, &WindowAxis::input);
    const int64_t windows = Product(axes, &WindowAxis::output);
    const int64_t size = Product(axes, &WindowAxis::kernel) * windows;
    std::ranges::fill(out, T{0});
    const int64_t planes = std::ssize(out) / std::max<int64_t>(pixels, 1);
    for (int64_t i = 0; i < size && !meter.ShouldStop(16 + planes); ++i) {
      const Shape place = PlaceOf(axes, i % windows, i / windows);
      int64_t at = 0;
      for (size_t a = 0; a < axes.size() && at >= 0; ++a) {
        at = place[a] >= 0 && place[a] < axes[a].input ? at * axes[a].input + place[a] : -1;
      }
      for (int64_t from = i; at >= 0 && at < std::ssize(out); at += pixels, from += size) {
        out[at] = WrappingAdd(out[at], in[from]);
      }
    }
  }

  Window window_;
};

}  // namespace

void RegisterDeformConvCol2imOps(OperatorRegistry& ops) {
  ops.Add({.name = "DeformConv",
           .versions = {19, 22},
           .types = {DType::kFloat32},
           .make = MakeDeformConv});
  ops.Add({.name = "Col2Im",
           .versions = {18},
           .types = Col2Im::Types::kSet,
           .make = [](NodeReader& node) { return std::make_shared<Col2Im>(Window::Read(node)); }});
}

}  // namespace onnxd
