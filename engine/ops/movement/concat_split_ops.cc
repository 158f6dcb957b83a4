// Concat and Split.
#include <algorithm>
#include <numeric>

#include "engine/base/memory.h"
#include "engine/base/text.h"
#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/movement/concat.h"

namespace onnxd {
namespace {

// One input of a Concat or one output of a Split: a slice of the whole tensor along an axis.
struct Part {
  int index;
  int64_t byte_offset;
  simd::StridedCopy copy;
};

// `sizes` are the parts' sizes along `axis`. The copies go into the whole, or out of it.
std::vector<Part> PlanParts(const ValueInfo& whole, int axis, Dims sizes, bool into_whole) {
  const AxisSplit split = SplitAt(whole.shape, axis);
  const Shape whole_strides = {split.size * split.inner, 1};
  std::vector<Part> parts;
  int64_t start = 0;
  for (int i = 0; i < std::ssize(sizes); start += sizes[i++]) {
    if (sizes[i] == 0) continue;
    const Shape shape = {split.outer, sizes[i] * split.inner};
    const Shape strides = Strides(shape);
    parts.push_back({i,
                     start * split.inner * ElementSize(whole.dtype),
                     {whole.dtype, shape, into_whole ? strides : whole_strides,
                      into_whole ? whole_strides : strides}});
  }
  return parts;
}

class Concat final : public Operator {
 public:
  explicit Concat(NodeReader& node) : axis_(node.Int("axis", 1)) {}

  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    std::optional<int> first;
    for (int i = 0; i < ctx.num_inputs(); ++i) {
      if (!ctx.has_input(i)) return Invalid("input %d is required, but is left out", i);
      if (!first && ctx.input(i).has_rank) first = i;
    }
    if (!first) return absl::OkStatus();
    Shape shape = ctx.input(*first).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    shape[axis] = 0;
    for (int i = 0; i < ctx.num_inputs(); ++i) {
      if (!Join(ctx.input(i), axis, shape)) {
        return Invalid(
            "the inputs must agree on all axes but %d, yet input %d is %s and input %d is %s", axis,
            *first, ctx.input(*first).ToString(), i, ctx.input(i).ToString());
      }
    }
    ctx.set_output_shape(0, shape);
    if (axis != 0 || !ctx.output(0).Sizes()) return absl::OkStatus();
    SizeElements all;
    for (int i = 0; i < ctx.num_inputs(); ++i) {
      const SizeElements part = ctx.input(i).Sizes().value_or(SizeElements());
      all.insert(all.end(), part.begin(), part.end());
    }
    return ctx.set_output_sizes(0, all);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& output = ctx.output(0);
    if (ctx.input(0).size() == output.size()) return Kernel::View();
    const int axis = *ResolveAxis(axis_, output.rank());
    Shape sizes;
    for (int i = 0; i < ctx.num_inputs(); ++i) sizes.push_back(ctx.input(i).dim(axis));
    return [parts = PlanParts(output, axis, sizes, true)](RunContext& run) {
      WorkMeter meter(run.parallel());
      for (const Part& part : parts) {
        const Tensor& input = run.input_tensor(part.index);
        if (meter.ShouldStop(input.size())) return run.CheckInterrupt();
        RETURN_IF_ERROR(CheckCopiesFit(input, input.size()));
        part.copy.Run(input.data(), run.output<std::byte>(0) + part.byte_offset, run.parallel());
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const int batch_axis = ctx.batch_axis(0);
    for (int i = 1; i < ctx.num_inputs(); ++i) {
      if (ctx.batch_axis(i) != batch_axis) return std::nullopt;
    }
    if (batch_axis == *ResolveAxis(axis_, ctx.output(0).rank()) && ctx.num_inputs() > 1)
      return std::nullopt;
    return batch_axis;
  }

  std::optional<Shape> EndToEndShape(std::span<const Value* const> inputs) const {
    Shape shape = inputs[0]->tensor().shape();
    const absl::StatusOr<int> axis = ResolveAxis(axis_, std::ssize(shape));
    if (!axis.ok() || SplitAt(shape, *axis).outer != 1) return std::nullopt;
    for (const Value* input : inputs.subspan(1)) {
      if (input == nullptr || !input->is_tensor() ||
          !Join(ValueInfo::Of(input->dtype(), input->tensor().shape()), *axis, shape)) {
        return std::nullopt;
      }
    }
    return shape;
  }

 private:
  // Adds `input` to `shape`. False if it does not fit.
  static bool Join(const ValueInfo& input, int axis, Shape& shape) {
    shape[axis] =
        AddSizes(shape[axis], input.has_rank && input.rank() > axis ? input.dim(axis) : kUnknown);
    if (!input.has_rank) return true;
    if (input.shape.size() != shape.size()) return false;
    for (int i = 0; i < input.rank(); ++i) {
      if (i == axis) continue;
      if (SurelyDiffer(shape[i], input.dim(i))) return false;
      if (IsKnown(input.dim(i)) || shape[i] == kUnknown) shape[i] = input.dim(i);
    }
    return true;
  }

  int64_t axis_;
};

class Split final : public Operator {
 public:
  explicit Split(NodeReader& node)
      : axis_(node.Int("axis", 0)),
        sizes_(node, "split", node.version() < 13 && !node.has_input(1), 1),
        last_may_be_short_(node.version() >= 18) {
    if (!node.Has("num_outputs")) return;
    if (const int64_t count = node.Int("num_outputs"); count != node.num_outputs()) {
      node.Refuse(Invalid("attribute \"num_outputs\" is %d, but the node has %s", count,
                          Counted(node.num_outputs(), "output")));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    ASSIGN_OR_RETURN(const Shape sizes, PartSizes(ctx, shape[axis]));
    const std::optional<SizeElements> elements =
        axis == 0 && IsKnown(sizes) ? CarriedSizes(ctx.input(0)) : std::nullopt;
    int64_t start = 0;
    for (int i = 0; i < ctx.num_outputs(); ++i) {
      shape[axis] = sizes[i];
      ctx.set_output_shape(i, shape);
      if (!elements) continue;
      const auto* first = elements->data() + start;
      start += ElementCount(shape);
      RETURN_IF_ERROR(ctx.set_output_sizes(i, SizeElements(first, elements->data() + start)));
    }
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    const int axis = *ResolveAxis(axis_, input.rank());
    const AxisSplit split = SplitAt(input.shape, axis);
    const Shape sizes = *PartSizes(ctx, split.size);
    if (split.outer == 1) {
      Shape starts = {0};
      for (const int64_t size : sizes) starts.push_back(starts.back() + size * split.inner);
      starts.pop_back();
      return Kernel::View(starts);
    }
    return [parts = PlanParts(input, axis, sizes, false)](RunContext& run) {
      WorkMeter meter(run.parallel());
      for (const Part& part : parts) {
        if (!run.has_output(part.index)) continue;
        if (meter.ShouldStop(run.output_tensor(part.index).size())) return run.CheckInterrupt();
        part.copy.Run(run.input<std::byte>(0) + part.byte_offset, run.output<std::byte>(part.index),
                      run.parallel());
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, axis_);
  }

 private:
  // Every size stays unknown until all of them can be checked.
  absl::StatusOr<Shape> PartSizes(const NodeInfo& node, int64_t total) const {
    const int count = node.num_outputs();
    RETURN_IF_ERROR(sizes_.Check(node, count));
    ASSIGN_OR_RETURN(const std::optional<Shape> given, sizes_.Sizes(node));
    if (!given || std::ranges::count(*given, kUnknown) > 0) return Shape(count, kUnknown);
    if (given->empty()) return EqualParts(total, count);
    if (std::ssize(*given) != count) {
      return Invalid("split must hold a size for each of the %d outputs, but holds %d", count,
                     given->size());
    }
    const int64_t sum = std::accumulate(given->begin(), given->end(), int64_t{0}, AddSizes);
    if (!SurelyDiffer(sum, total)) return *given;
    return Invalid("split must add up to the axis's size %d, but %s adds up to %d", total,
                   ShapeString(*given), sum);
  }

  absl::StatusOr<Shape> EqualParts(int64_t total, int count) const {
    if (!IsKnown(total)) return Shape(count, count == 1 ? total : kUnknown);
    Shape sizes(count, CeilDiv(total, count));
    sizes.back() = total - sizes[0] * (count - 1);
    if (sizes.back() == sizes[0] || (last_may_be_short_ && sizes.back() >= 0)) return sizes;
    return Invalid("an axis of size %d cannot be split into %d equal parts", total, count);
  }

  int64_t axis_;
  IntList sizes_;
  bool last_may_be_short_;
};

}  // namespace

std::optional<Shape> EndToEndShape(const Operator& op, std::span<const Value* const> inputs) {
  const auto* concat = dynamic_cast<const Concat*>(&op);
  return concat == nullptr ? std::nullopt : concat->EndToEndShape(inputs);
}

void RegisterConcatSplitOps(OperatorRegistry& ops) {
  ops.Add({.name = "Concat", .versions = {1, 4, 11, 13}, .make = FromNode<Concat>});
  ops.Add({.name = "Split", .versions = {1, 2, 11, 13, 18}, .make = FromNode<Split>});
}

}  // namespace onnxd
