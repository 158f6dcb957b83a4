// Operators that make a tensor from a few numbers: ConstantOfShape, Range, EyeLike and OneHot.
#include <algorithm>
#include <cmath>

#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/movement/filling.h"

namespace onnxd {
namespace {

class ConstantOfShape final : public Operator {
 public:
  explicit ConstantOfShape(NodeReader& node) : value_(node.TensorValue("value")) {
    if (value_ && (value_.size() != 1 || value_.dtype() == DType::kString)) {
      node.Refuse(
          Invalid("attribute \"value\" must hold one number, but is %s", value_.TypeString()));
    }
    if (!value_) value_ = Tensor::Borrow(DType::kFloat32, {}, &kZero);
  }

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return value_.dtype();
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(sizes_.Check(ctx));
    ASSIGN_OR_RETURN(const std::optional<Shape> shape, sizes_.Sizes(ctx));
    if (shape) ctx.set_output_shape(0, *shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      Fill(value_.data(), run.output_tensor(0), run.parallel());
      return absl::OkStatus();
    };
  }

  std::optional<int> ShapeOperand() const override { return 0; }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const Shape& shape = ctx.output(0).shape;
    const auto batch = std::ranges::find(shape, ctx.batch_symbol());
    if (batch == shape.end() || ctx.batch_axis(0) != BatchContext::kNoBatchAxis)
      return std::nullopt;
    return batch - shape.begin();
  }

 private:
  static constexpr float kZero = 0;

  Tensor value_;
  IntList sizes_{"the shape", 0};
};

class Range final : public Operator {
 public:
  // Each element is computed on its own, in a type at least as precise as any stash type.
  explicit Range(NodeReader& node) { node.Ignore("stash_type"); }

  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckOneElement(ctx, 0, "start"));
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "limit"));
    RETURN_IF_ERROR(CheckOneElement(ctx, 2, "delta"));
    ASSIGN_OR_RETURN(const int64_t count, Count(ctx));
    ctx.set_output_shape(0, Shape{count});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [](RunContext& run) {
      const Tensor& start = run.input_tensor(0);
      const Tensor& delta = run.input_tensor(2);
      if (IsFloat(start.dtype())) {
        Write(start.DoubleAt(0), delta.DoubleAt(0), run);
      } else {
        // Unsigned, so that the product may wrap on its way to a sum that is in range.
        Write<uint64_t>(start.IntAt(0), delta.IntAt(0), run);
      }
      return absl::OkStatus();
    };
  }

 private:
  static absl::StatusOr<int64_t> Count(const NodeInfo& node) {
    const Tensor* start = node.constant(0);
    const Tensor* limit = node.constant(1);
    const Tensor* delta = node.constant(2);
    if (delta != nullptr && delta->DoubleAt(0) == 0) return Invalid("delta must not be 0");
    if (start == nullptr || delta == nullptr) return kUnknown;
    if (limit == nullptr) {
      const bool counts_up = start->DoubleAt(0) == 0 && delta->DoubleAt(0) == 1;
      const std::optional<SizeElements>& size = node.input(1).elements;
      return counts_up && size ? size->front().value : kUnknown;
    }
    if (IsFloat(start->dtype())) {
      double distance = limit->DoubleAt(0) - start->DoubleAt(0);
      if (start->dtype() == DType::kFloat32) distance = static_cast<float>(distance);
      const double count = std::ceil(distance / delta->DoubleAt(0));
      if (std::isnan(count))
        return Invalid("start, limit and delta must give a count, but give NaN");
      return static_cast<int64_t>(std::clamp(count, 0.0, 2.0 * kMaxElements));
    }
    const __int128_t step = delta->IntAt(0);
    const __int128_t distance = __int128_t{limit->IntAt(0)} - start->IntAt(0);
    const __int128_t count = (distance + step + (step > 0 ? -1 : 1)) / step;
    return static_cast<int64_t>(std::clamp<__int128_t>(count, 0, 2 * kMaxElements));
  }

  template <typename T>
  static void Write(T start, T delta, RunContext& run) {
    Generate<T>(run.output_tensor(0), run.parallel(),
                [=](int64_t i) { return start + static_cast<T>(i) * delta; });
  }
};

class EyeLike final : public Operator {
 public:
  explicit EyeLike(NodeReader& node)
      : shift_(node.Int("k", 0)), type_(ReadNumberType(node, "dtype")) {}

  DType OutputType(const NodeInfo& node, int /*output*/) const override {
    return type_.value_or(node.input(0).dtype);
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 2, 2));
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [this, columns = ctx.input(0).dim(1)](RunContext& run) {
      Generate<int64_t>(run.output_tensor(0), run.parallel(),
                        [&](int64_t i) { return i % columns - i / columns == shift_ ? 1 : 0; });
      return absl::OkStatus();
    };
  }

 private:
  int64_t shift_;
  std::optional<DType> type_;
};

class OneHot final : public Operator {
 public:
  explicit OneHot(NodeReader& node)
      : axis_(node.Int("axis", -1)), counts_from_back_(node.version() >= 11) {}

  DType OutputType(const NodeInfo& node, int /*output*/) const override {
    return node.input(2).dtype;
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "depth"));
    if (SurelyDiffer(ctx.input(2).size(), 2)) {
      return Invalid("values must hold the off value and the on value, but is %s",
                     ctx.input(2).ToString());
    }
    int64_t depth = kUnknown;
    if (const Tensor* given = ctx.constant(1)) {
      simd::Convert(given->dtype(), given->data(), 1, DType::kInt64, &depth);
      if (depth < 0) return Invalid("depth must not be negative, but is %d", depth);
    }
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape) + 1));
    shape.insert(shape.begin() + axis, depth);
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& output = ctx.output(0);
    const AxisSplit split = SplitAt(output.shape, *ResolveAxis(axis_, output.rank()));
    return Kernel([this, split](RunContext& run) { return Run(split, run); })
        .WithScratch(ctx.input(0).size() * int64_t{sizeof(int64_t)});
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> batch_axis = ctx.SoleBatchAxis(0);
    return batch_axis >= *ResolveAxis(axis_, ctx.output(0).rank()) ? *batch_axis + 1 : batch_axis;
  }

 private:
  absl::Status Run(AxisSplit split, RunContext& run) const {
    const Tensor& given = run.input_tensor(0);
    const Tensor& values = run.input_tensor(2);
    Tensor& output = run.output_tensor(0);
    RETURN_IF_ERROR(CheckCopiesFit(values, output.size()));
    auto* indices = run.scratch<int64_t>();
    simd::Convert(given.dtype(), given.data(), given.size(), DType::kInt64, indices);
    Fill(values.data(), output, run.parallel());
    const int64_t width = ElementSize(values.dtype());
    WorkMeter meter(run.parallel());
    for (int64_t i = 0; i < given.size() && !meter.ShouldStop(8); ++i) {
      const int64_t index =
          indices[i] < 0 && counts_from_back_ ? indices[i] + split.size : indices[i];
      // An index out of range gives a line of off values.
      if (index < 0 || index >= split.size) continue;
      const int64_t at = (i / split.inner * split.size + index) * split.inner + i % split.inner;
      CopyElements(values.dtype(), values.data() + width, 1, output.mutable_data() + at * width);
    }
    return absl::OkStatus();
  }

  int64_t axis_;
  bool counts_from_back_;
};

}  // namespace

void RegisterFillOps(OperatorRegistry& ops) {
  ops.Add({.name = "ConstantOfShape",
           .versions = {9, 20, 21, 23, 24, 25},
           .make = FromNode<ConstantOfShape>});
  ops.Add({.name = "Range", .versions = {11, 27}, .make = FromNode<Range>});
  ops.Add({.name = "EyeLike", .versions = {9, 22}, .make = FromNode<EyeLike>});
  ops.Add({.name = "OneHot", .versions = {9, 11, 28}, .make = FromNode<OneHot>});
}

}  // namespace onnxd
