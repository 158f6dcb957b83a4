// Operators that reorder or repeat elements by a fixed rule.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using simd::StridedCopy;

class Transpose final : public Operator {
 public:
  explicit Transpose(NodeReader& node) {
    const std::vector<int64_t> given = node.Ints("perm");
    permutation_.assign(given.begin(), given.end());
    Shape sorted = permutation_;
    std::ranges::sort(sorted);
    if (sorted != AllAxes(std::ssize(sorted))) {
      node.Refuse(Invalid("attribute \"perm\" must hold each of 0 to %d once, but is [%s]",
                          std::ssize(given) - 1, absl::StrJoin(given, ",")));
    }
  }

  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    if (!input.has_rank) {
      if (!permutation_.empty()) ctx.set_output_shape(0, Shape(permutation_.size(), kUnknown));
      return absl::OkStatus();
    }
    Shape shape = Permutation(ctx);
    if (shape.size() != input.shape.size()) {
      return Invalid("attribute \"perm\" must list the input's %d axes, but lists %d", input.rank(),
                     shape.size());
    }
    for (int64_t& axis : shape) axis = input.shape[axis];
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    return CopyKernel(StridedCopy::Transposing(input.dtype, input.shape, Permutation(ctx)));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const Shape permutation = Permutation(ctx);
    return std::ranges::find(permutation, ctx.batch_axis(0)) - permutation.begin();
  }

 private:
  Shape Permutation(const NodeInfo& node) const {
    if (!permutation_.empty()) return permutation_;
    Shape reversed = AllAxes(node.input(0).rank());
    std::ranges::reverse(reversed);
    return reversed;
  }

  Shape permutation_;
};

class Expand final : public Operator {
 public:
  explicit Expand(NodeReader& /*node*/) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(target_.Check(ctx));
    ASSIGN_OR_RETURN(const std::optional<Shape> target, target_.Sizes(ctx));
    if (!target) return absl::OkStatus();
    ASSIGN_OR_RETURN(Shape shape, Broadcast(ctx.input(0).shape, *target));
    // The input alone may determine the shape. It stays unknown until the target has been checked
    // too.
    if (IsKnown(shape) && ctx.input(0).is_static() && std::ranges::count(*target, kUnknown) > 0) {
      shape[shape.size() - target->size() +
            (std::ranges::find(*target, kUnknown) - target->begin())] = kUnknown;
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    return CopyKernel(StridedCopy::Broadcasting(input.dtype, input.shape, ctx.output(0).shape));
  }

  std::optional<int> ShapeOperand() const override { return 1; }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<Shape> target = target_.Sizes(ctx).value_or(std::nullopt);
    if (!target || ctx.batch_axis(1) != BatchContext::kNoBatchAxis) return std::nullopt;
    const ValueInfo& input = ctx.input(0);
    const int rank = ctx.output(0).rank();
    const int target_start = rank - static_cast<int>(target->size());
    if (const int batch_axis = ctx.batch_axis(0); batch_axis != BatchContext::kNoBatchAxis) {
      const int axis = batch_axis + rank - input.rank();
      const int64_t wanted = axis < target_start ? 1 : (*target)[axis - target_start];
      if (wanted == 1 || SurelyEqual(wanted, input.dim(batch_axis))) return axis;
      return std::nullopt;
    }
    // The same elements for every sample.
    const auto batch = std::ranges::find(*target, ctx.batch_symbol());
    const int axis = target_start + static_cast<int>(batch - target->begin());
    const int own_axis = axis - rank + input.rank();
    if (batch == target->end() || (own_axis >= 0 && input.dim(own_axis) != 1)) return std::nullopt;
    return axis;
  }

 private:
  IntList target_{"shape", 1};
};

class Tile final : public Operator {
 public:
  explicit Tile(NodeReader& node) : one_axis_(node.version() == 1) {}

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(Shape shape, Repeats(ctx));
    for (int axis = 0; axis < ctx.input(0).rank(); ++axis) {
      shape[axis] = MultiplySizes(shape[axis], ctx.input(0).dim(axis));
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    const Shape input_strides = Strides(input.shape);
    Shape shape;
    Shape strides;
    for (int axis = 0; axis < input.rank(); ++axis) {
      shape.insert(shape.end(), {ctx.output(0).dim(axis) / input.dim(axis), input.dim(axis)});
      strides.insert(strides.end(), {0, input_strides[axis]});
    }
    return CopyKernel({input.dtype, shape, strides});
  }

  std::optional<int> ShapeOperand() const override {
    return one_axis_ ? std::nullopt : std::optional(1);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const absl::StatusOr<Shape> repeats = Repeats(ctx);
    if (!repeats.ok() || one_axis_ || ctx.batch_axis(1) != BatchContext::kNoBatchAxis)
      return std::nullopt;
    if (const int batch_axis = ctx.batch_axis(0); batch_axis != BatchContext::kNoBatchAxis) {
      return (*repeats)[batch_axis] == 1 ? std::optional(batch_axis) : std::nullopt;
    }
    const auto batch = std::ranges::find(*repeats, ctx.batch_symbol());
    if (batch == repeats->end()) return std::nullopt;
    return batch - repeats->begin();
  }

 private:
  // Returns one repeat count per axis.
  absl::StatusOr<Shape> Repeats(const NodeInfo& node) const {
    const int rank = node.input(0).rank();
    RETURN_IF_ERROR(repeats_.Check(node));
    ASSIGN_OR_RETURN(const std::optional<Shape> repeats, repeats_.Sizes(node));
    if (!one_axis_) {
      if (!repeats) return Shape(rank, kUnknown);
      if (std::ssize(*repeats) == rank) return *repeats;
      return Invalid("repeats must hold one number for each of the input's %d axes, but holds %d",
                     rank, repeats->size());
    }
    RETURN_IF_ERROR(CheckOneElement(node, 1, "tiles"));
    RETURN_IF_ERROR(CheckOneElement(node, 2, "axis"));
    const std::optional<Shape> given_axis = IntList("axis", 2).Numbers(node);
    if (!repeats || !given_axis) return Shape(rank, kUnknown);
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(given_axis->front(), rank));
    Shape all(rank, 1);
    all[axis] = repeats->front();
    return all;
  }

  IntList repeats_{"repeats", 1};
  // Opset 1 repeats along one axis, which a third input names.
  bool one_axis_;
};

// Moves square blocks of pixels into channels, or back.
class BlockShuffle final : public Operator {
 public:
  BlockShuffle(NodeReader& node, bool to_space)
      : block_(node.Int("blocksize")),
        to_space_(to_space),
        channel_first_(node.Choice<bool>("mode", {{"DCR", false}, {"CRD", true}})) {
    if (block_ < 1 || block_ > kLargestBlock) {
      node.Refuse(Invalid("attribute \"blocksize\" must be from 1 to %d, but is %d", kLargestBlock,
                          block_));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 4, 4));
    Shape shape = ctx.input(0).shape;
    for (int axis = 1; axis < 4; ++axis) {
      const int64_t factor = axis == 1 ? block_ * block_ : block_;
      int64_t& size = shape[axis];
      if ((axis == 1) != to_space_) {
        size = MultiplySizes(size, factor);
      } else if (!IsKnown(size)) {
        size = kUnknown;
      } else if (size % factor == 0) {
        size /= factor;
      } else {
        return Invalid("with blocksize %d, axis %d must be a multiple of %d, but has size %d",
                       block_, axis, factor, size);
      }
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Shape& deep = (to_space_ ? ctx.input(0) : ctx.output(0)).shape;
    const int64_t n = deep[0];
    const int64_t c = deep[1] / (block_ * block_);
    const int64_t h = deep[2];
    const int64_t w = deep[3];
    const auto transposing = [&](const Shape& shape, const Shape& permutation) {
      return CopyKernel(StridedCopy::Transposing(ctx.input(0).dtype, shape, permutation));
    };
    if (!to_space_) {
      return transposing({n, c, h, block_, w, block_},
                         channel_first_ ? Shape{0, 1, 3, 5, 2, 4} : Shape{0, 3, 5, 1, 2, 4});
    }
    if (channel_first_) return transposing({n, c, block_, block_, h, w}, {0, 1, 4, 2, 5, 3});
    return transposing({n, block_, block_, c, h, w}, {0, 3, 4, 1, 5, 2});
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.batch_axis(0) == 0 ? std::optional(0) : std::nullopt;
  }

 private:
  static constexpr int64_t kLargestBlock = 1 << 24;

  int64_t block_;
  bool to_space_;
  bool channel_first_;
};

class ReverseSequence final : public Operator {
 public:
  explicit ReverseSequence(NodeReader& node) : batch_axis_(node.Int("batch_axis", 1)) {
    const int64_t time_axis = node.Int("time_axis", 0);
    if (!(batch_axis_ == 0 && time_axis == 1) && !(batch_axis_ == 1 && time_axis == 0)) {
      node.Refuse(
          Invalid("batch_axis and time_axis must be 0 and 1 in some order, but are %d and %d",
                  batch_axis_, time_axis));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 2));
    RETURN_IF_ERROR(CheckRank(ctx.input(1), "sequence_lens", 1, 1));
    const int64_t batch = ctx.input(0).shape[batch_axis_];
    if (SurelyDiffer(ctx.input(1).dim(0), batch)) {
      return Invalid("sequence_lens must hold %d lengths, but holds %d", batch,
                     ctx.input(1).dim(0));
    }
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& input = run.input_tensor(0);
      const Shape strides = Strides(input.shape());
      const int64_t width = ElementSize(input.dtype());
      const int64_t steps = input.shape()[1 - batch_axis_];
      WorkMeter meter(run.parallel());
      for (int64_t row = 0; row < input.shape()[batch_axis_]; ++row) {
        const int64_t length = run.input<int64_t>(1)[row];
        if (length < 0 || length > steps) {
          return Invalid("sequence_lens must be from 0 to %d, but element %d is %d", steps, row,
                         length);
        }
        const auto offset = [&](int64_t step) {
          return (row * strides[batch_axis_] + step * strides[1 - batch_axis_]) * width;
        };
        for (int64_t step = 0; step < steps; ++step) {
          if (meter.ShouldStop(strides[1] + 8)) return run.CheckInterrupt();
          CopyElements(input.dtype(),
                       input.data() + offset(step < length ? length - 1 - step : step), strides[1],
                       run.output<std::byte>(0) + offset(step));
        }
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if (ctx.batch_axis(0) != batch_axis_ || ctx.batch_axis(1) != 0) return std::nullopt;
    return ctx.batch_axis(0);
  }

 private:
  int64_t batch_axis_;
};

template <bool kToSpace>
OperatorOr MakeBlockShuffle(NodeReader& node) {
  return std::make_shared<BlockShuffle>(node, kToSpace);
}

}  // namespace

void RegisterTransposeTileOps(OperatorRegistry& ops) {
  ops.Add({.name = "Transpose", .versions = {1, 13, 21, 23, 24, 25}, .make = FromNode<Transpose>});
  ops.Add({.name = "Expand", .versions = {8, 13}, .make = FromNode<Expand>});
  ops.Add({.name = "Tile", .versions = {1, 6, 13}, .make = FromNode<Tile>});
  ops.Add({.name = "DepthToSpace", .versions = {1, 11, 13, 28}, .make = MakeBlockShuffle<true>});
  ops.Add({.name = "SpaceToDepth", .versions = {1, 13, 28}, .make = MakeBlockShuffle<false>});
  ops.Add({.name = "ReverseSequence", .versions = {10, 28}, .make = FromNode<ReverseSequence>});
}

}  // namespace onnxd
