// Gather, GatherElements, GatherND and Compress.
#include <algorithm>
#include <array>
#include <atomic>

#include "engine/ops/movement/indexing.h"
#include "engine/tensor/element_width.h"

namespace onnxd {
namespace {

constexpr int kNoBatchAxis = BatchContext::kNoBatchAxis;

class Gather final : public Operator {
 public:
  explicit Gather(NodeReader& node) : axis_(node.Int("axis", 0)) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& data = ctx.input(0);
    const ValueInfo& indices = ctx.input(1);
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, data.rank()));
    Shape shape = data.shape;
    shape.insert(shape.erase(shape.begin() + axis), indices.shape.begin(), indices.shape.end());
    ctx.set_output_shape(0, shape);
    if (!indices.constant || indices.size() > ValueInfo::kMaxSizes || !IsKnown(data.dim(axis))) {
      return absl::OkStatus();
    }
    Shape positions(indices.size());
    RETURN_IF_ERROR(
        ResolveIndices(indices.constant, {&data.shape[axis], 1}, axis, positions.data()));
    const std::optional<SizeElements> all = data.rank() == 1 ? CarriedSizes(data) : std::nullopt;
    if (!all) return absl::OkStatus();
    SizeElements taken;
    for (const int64_t position : positions) taken.push_back((*all)[position]);
    return ctx.set_output_sizes(0, taken);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& data = ctx.input(0);
    const int axis = *ResolveAxis(axis_, data.rank());
    const AxisSplit split = SplitAt(data.shape, axis);
    if (const Tensor* only = ctx.constant(1); only != nullptr && only->size() == 1) {
      const int64_t position = (only->IntAt(0) + split.size) % split.size;
      return CopyKernel(
          {data.dtype, Shape{split.outer, split.inner}, Shape{split.size * split.inner, 1}},
          position * split.inner);
    }
    return Kernel([split, axis](RunContext& run) {
             const Tensor& indices = run.input_tensor(1);
             auto* positions = run.scratch<int64_t>();
             RETURN_IF_ERROR(ResolveIndices(indices, {&split.size, 1}, axis, positions));
             return TakeAlongAxis(run.input_tensor(0), split, Dims(positions, indices.size()),
                                  run.output_tensor(0), run.parallel());
           })
        .WithScratch(OffsetsBytes(ctx.input(1)));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const int axis = *ResolveAxis(axis_, ctx.input(0).rank());
    if (const std::optional<int> batch_axis = ctx.SoleBatchAxis(1)) return axis + *batch_axis;
    const std::optional<int> batch_axis = BatchAxisOtherThan(ctx, axis);
    return batch_axis > axis ? *batch_axis + ctx.input(1).rank() - 1 : batch_axis;
  }

 private:
  int64_t axis_;
};

class GatherElements final : public Operator {
 public:
  explicit GatherElements(NodeReader& node) : axis_(node.Int("axis", 0)) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckElementIndices(ctx.input(0), ctx.input(1), axis_));
    ctx.set_output_shape(0, ctx.input(1).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& data = run.input_tensor(0);
      Tensor& output = run.output_tensor(0);
      RETURN_IF_ERROR(CheckCopiesFit(data, output.size()));
      const ElementOffsets offsets(data.shape(), run.input_tensor(1), axis_);
      std::atomic<bool> failed = false;
      run.parallel().ForRanges(output.size(), 16 * kPiece, [&](int64_t begin, int64_t end, int) {
        if (!Take(data, offsets, begin, end, output).ok()) failed = true;
      });
      // One thread finds the first bad index, so that the message is always the same.
      return failed ? Take(data, offsets, 0, output.size(), output) : absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const int batch_axis = ctx.batch_axis(1);
    if (batch_axis == kNoBatchAxis) return std::nullopt;
    if (batch_axis == *ResolveAxis(axis_, ctx.input(0).rank())) return ctx.SoleBatchAxis(1);
    const bool paired = ctx.batch_axis(0) == batch_axis &&
                        SurelyEqual(ctx.input(0).dim(batch_axis), ctx.input(1).dim(batch_axis));
    return paired ? std::optional(batch_axis) : std::nullopt;
  }

 private:
  // The number of offsets per chunk: few enough to stay in the L1 cache until they are used.
  static constexpr int64_t kPiece = 1024;

  static absl::Status Take(const Tensor& data, const ElementOffsets& offsets, int64_t begin,
                           int64_t end, Tensor& output) {
    std::array<int64_t, kPiece> piece;
    for (; begin < end; begin += kPiece) {
      const int64_t count = std::min(kPiece, end - begin);
      RETURN_IF_ERROR(offsets.Write(begin, begin + count, piece.data()));
      VisitWidth(data.dtype(), [&]<typename T>() {
        std::transform(piece.begin(), piece.begin() + count, output.mutable_data<T>() + begin,
                       [from = data.data<T>()](int64_t offset) { return from[offset]; });
      });
    }
    return absl::OkStatus();
  }

  int64_t axis_;
};

class GatherND final : public Operator {
 public:
  explicit GatherND(NodeReader& node) : batch_axes_(node.Int("batch_dims", 0)) {}

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const std::optional<Shape> shape,
                     SlicesShape(ctx.input(0), ctx.input(1), batch_axes_));
    if (shape) ctx.set_output_shape(0, *shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return Kernel([this](RunContext& run) {
             const Tensor& data = run.input_tensor(0);
             Tensor& output = run.output_tensor(0);
             auto* slices = run.scratch<int64_t>();
             ASSIGN_OR_RETURN(const int64_t length,
                              SliceNumbers(data.shape(), run.input_tensor(1), batch_axes_, slices));
             return TakeAlongAxis(data, {1, data.size() / length, length},
                                  Dims(slices, output.size() / length), output, run.parallel());
           })
        .WithScratch(OffsetsBytes(ctx.input(1)));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const int positions = ctx.input(1).rank() - 1;
    const int batch_axis = ctx.batch_axis(1);
    if (batch_axis == kNoBatchAxis) {
      const int64_t in_slice = ctx.batch_axis(0) - batch_axes_ - ctx.input(1).dim(-1);
      return in_slice >= 0 ? std::optional<int>(positions + in_slice) : std::nullopt;
    }
    const int data_batch_axis = batch_axis < batch_axes_ ? batch_axis : kNoBatchAxis;
    return batch_axis < positions && ctx.batch_axis(0) == data_batch_axis
               ? std::optional(batch_axis)
               : std::nullopt;
  }

 private:
  int64_t batch_axes_;
};

class Compress final : public Operator {
 public:
  explicit Compress(NodeReader& node) {
    if (node.Has("axis")) axis_ = node.Int("axis");
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(1), "condition", 1, 1));
    Shape shape = axis_ ? ctx.input(0).shape : Shape{ctx.input(0).size()};
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_.value_or(0), std::ssize(shape)));
    const Tensor* condition = ctx.constant(1);
    if (condition == nullptr || !IsKnown(shape[axis])) {
      shape[axis] = kUnknown;
    } else {
      const std::span<const bool> flags = condition->values<bool>();
      const auto within = flags.begin() + std::min(shape[axis], condition->size());
      if (const auto stray = std::find(within, flags.end(), true); stray != flags.end()) {
        return Invalid("the condition selects position %d, but there are only %d",
                       stray - flags.begin(), shape[axis]);
      }
      shape[axis] = std::count(flags.begin(), within, true);
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& data = ctx.input(0);
    const AxisSplit split = axis_ ? SplitAt(data.shape, *ResolveAxis(*axis_, data.rank()))
                                  : AxisSplit{1, data.size(), 1};
    return Kernel([split](RunContext& run) {
             auto* positions = run.scratch<int64_t>();
             int64_t count = 0;
             for (int64_t i = 0; i < run.input_tensor(1).size(); ++i) {
               if (run.input<bool>(1)[i]) positions[count++] = i;
             }
             return TakeAlongAxis(run.input_tensor(0), split, Dims(positions, count),
                                  run.output_tensor(0), run.parallel());
           })
        .WithScratch(OffsetsBytes(ctx.input(1)));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return axis_ ? BatchAxisOtherThan(ctx, *axis_) : std::nullopt;
  }

 private:
  std::optional<int64_t> axis_;
};

}  // namespace

void RegisterGatherOps(OperatorRegistry& ops) {
  ops.Add({.name = "Gather", .versions = {1, 11, 13}, .make = FromNode<Gather>});
  ops.Add({.name = "GatherElements", .versions = {11, 13}, .make = FromNode<GatherElements>});
  ops.Add({.name = "GatherND", .versions = {11, 12, 13, 29}, .make = FromNode<GatherND>});
  ops.Add({.name = "Compress", .versions = {9, 11, 28}, .make = FromNode<Compress>});
}

}  // namespace onnxd
