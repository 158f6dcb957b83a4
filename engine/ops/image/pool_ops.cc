// The pools, and MaxUnpool.
#include <algorithm>

#include "engine/graph/operator_registry.h"
#include "engine/ops/common/strided_offset.h"
#include "engine/ops/image/pooling.h"

namespace onnxd {
namespace {

using enum Pooling::Kind;

OperatorOr MakePooling(NodeReader& node, Pooling::Kind kind, bool global) {
  Pooling::Options options = {.kind = kind,
                              .global = global,
                              .window = Window::Read(node),
                              .count_include_pad = node.Bool("count_include_pad", false),
                              .column_major_indices = node.Bool("storage_order", false)};
  if (kind == kLp) {
    options.p = node.version() == 1 ? node.Float("p") : static_cast<float>(node.Int("p"));
    if (!(options.p > 0)) return Invalid("p must be positive, but is %g", options.p);
  }
  return std::make_shared<Pooling>(std::move(options));
}

// Indices count in a tensor of the shape that the window implies. With `output_shape`, that tensor
// is the leading corner of the output.
class MaxUnpool final : public Operator {
 public:
  explicit MaxUnpool(Window window) : window_(std::move(window)) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    RETURN_IF_ERROR(CheckIsImage(x));
    if (!std::ranges::equal(x.shape, ctx.input(1).shape, std::not_fn(SurelyDiffer))) {
      return Invalid("the indices need the input's shape, %s, but have %s", ShapeString(x.shape),
                     ShapeString(ctx.input(1).shape));
    }
    ASSIGN_OR_RETURN(Shape shape, ImpliedShape(x.shape));
    if (ctx.has_input(2)) {
      if (ctx.input(2).rank() != 1 || SurelyDiffer(ctx.input(2).size(), x.rank())) {
        return Invalid("output_shape needs %d values, but is %s", x.rank(),
                       ctx.input(2).ToString());
      }
      const Shape implied = std::exchange(shape, Shape(x.rank(), kUnknown));
      if (ctx.constant(2) != nullptr) shape = ctx.constant(2)->ToInts();
      for (int i = 0; ctx.constant(2) != nullptr && i < x.rank(); ++i) {
        if (shape[i] >= std::max<int64_t>(implied[i], 0)) continue;
        return Invalid("output_shape must be at least %s, but has %d on axis %d",
                       ShapeString(implied), shape[i], i);
      }
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [implied = *ImpliedShape(ctx.input(0).shape),
            strides = Strides(ctx.output(0).shape)](RunContext& run) {
      Tensor& y = run.output_tensor(0);
      const int64_t width = ElementSize(y.dtype());
      const int64_t size = ElementCount(implied);
      std::fill_n(y.mutable_data(), y.byte_size(), std::byte{0});
      const std::byte* from = run.input<std::byte>(0);
      for (const int64_t index : run.input_tensor(1).values<int64_t>()) {
        if (index < 0 || index >= size) return Invalid("index %d is outside [0, %d)", index, size);
        std::copy_n(from, width, y.mutable_data() + StridedOffset(implied, strides, index) * width);
        from += width;
      }
      return absl::OkStatus();
    };
  }

 private:
  absl::StatusOr<Shape> ImpliedShape(Dims x) const {
    ASSIGN_OR_RETURN(const simd::WindowAxes axes,
                     window_.SlideTransposed(x.subspan(2), window_.kernel_shape));
    return ImageShape{x[0], x[1], OutputSizes(axes)}.In(Layout::kChannelsFirst);
  }

  Window window_;
};

}  // namespace

void RegisterPoolOps(OperatorRegistry& ops) {
  using enum DType;
  const auto add = [&ops](std::string_view name, std::vector<int> versions, Pooling::Kind kind) {
    ops.Add({.name = name,
             .versions = std::move(versions),
             .types = kind == kMax ? DTypeSet{kFloat32, kFloat64, kInt8, kUint8}
                                   : DTypeSet{kFloat32, kFloat64},
             .make = [kind, global = name.starts_with("Global")](NodeReader& node) {
               return MakePooling(node, kind, global);
             }});
  };
  add("MaxPool", {1, 8, 10, 11, 12, 22}, kMax);
  add("AveragePool", {1, 7, 10, 11, 19, 22}, kAverage);
  add("LpPool", {1, 2, 11, 18, 22}, kLp);
  add("GlobalMaxPool", {1, 22}, kMax);
  add("GlobalAveragePool", {1, 22}, kAverage);
  add("GlobalLpPool", {1, 2, 22}, kLp);
  ops.Add({.name = "MaxUnpool", .versions = {9, 11, 22}, .make = [](NodeReader& node) {
             return std::make_shared<MaxUnpool>(Window::Read(node));
           }});
}

}  // namespace onnxd
