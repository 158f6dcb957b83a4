// The pooling operators, and MaxUnpool.
#include <algorithm>

#include "engine/graph/operator_registry.h"
#include "engine/ops/image/pooling.h"

namespace onnxd {
namespace {

using enum PoolOperator::Kind;

OperatorOr MakePooling(NodeReader& node, PoolOperator::Kind kind, bool global) {
  PoolOperator::Options options = {.kind = kind,
                                   .global = global,
                                   .window = Window::Read(node),
                                   .count_include_pad = node.Bool("count_include_pad", false),
                                   .column_major_indices = node.Bool("storage_order", false)};
  if (kind == kLp) {
    options.p = node.version() == 1 ? node.Float("p") : static_cast<float>(node.Int("p"));
    if (!(options.p > 0)) return Invalid("p must be positive, but is %g", options.p);
  }
  return std::make_shared<PoolOperator>(std::move(options));
}

// Indices are offsets into the flattened output. Its shape is `output_shape`, or else follows from
// the window.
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
      shape = Shape(x.rank(), kUnknown);
      if (const Tensor* given = ctx.constant(2)) {
        shape = given->ToInts();
        if (!IsKnown(shape)) return Invalid("output_shape must not hold negative numbers");
        if (ElementCount(shape) == 0 && x.size() > 0) {
          return Invalid("output_shape %s has no element for the indices", ShapeString(shape));
        }
      }
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [](RunContext& run) {
      Tensor& y = run.output_tensor(0);
      const int64_t width = ElementSize(y.dtype());
      const int64_t size = y.size();
      std::fill_n(y.mutable_data(), y.byte_size(), std::byte{0});
      const std::byte* from = run.input<std::byte>(0);
      for (const int64_t index : run.input_tensor(1).values<int64_t>()) {
        if (index < 0 || index >= size) return Invalid("index %d is outside [0, %d)", index, size);
        std::copy_n(from, width, y.mutable_data() + index * width);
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
  const auto add = [&ops](std::string_view name, std::vector<int> versions,
                          PoolOperator::Kind kind) {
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
