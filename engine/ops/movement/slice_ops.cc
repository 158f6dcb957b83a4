// Slice.
#include <algorithm>
#include <limits>

#include "engine/base/memory.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

// The range that a slice selects on one axis. Only `count` is valid while anything is unknown.
struct Cut {
  int64_t start = 0;
  int64_t step = 1;
  int64_t count = kUnknown;
  bool is_whole = false;
};

Cut CutAxis(int64_t size, SizeElement start, SizeElement end, SizeElement step) {
  if (!start.known || !step.known) return {};
  if (!IsKnown(size) || !end.known) {
    // Exporters write "to the end" as the largest int32 or int64.
    const bool to_end =
        end.known ? end.value >= std::numeric_limits<int32_t>::max() : SurelyEqual(end.value, size);
    if (start.value != 0 || step.value != 1 || !to_end) return {};
    return {.count = size, .is_whole = true};
  }
  if (size == 0) return {.count = 0};
  const auto place = [&](int64_t at, int64_t low, int64_t high) {
    return std::clamp(at < 0 ? at + size : at, low, high);
  };
  // A step beyond the size takes one element, as the size itself does, and cannot overflow.
  Cut cut{.step = std::clamp(step.value, -size, size)};
  const bool forward = cut.step > 0;
  cut.start = place(start.value, 0, forward ? size : size - 1);
  const int64_t distance =
      forward ? place(end.value, 0, size) - cut.start : cut.start - place(end.value, -1, size - 1);
  cut.count = CeilDiv(std::max<int64_t>(distance, 0), std::abs(cut.step));
  return cut;
}

class Slice final : public Operator {
 public:
  explicit Slice(NodeReader& node)
      : starts_(node, "starts", node.version() < 10, 1),
        ends_(node, "ends", node.version() < 10, 2),
        axes_(node, "axes", node.version() < 10, 3) {}

  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    if (!input.has_rank) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Cuts cuts, CutAxes(ctx));
    Shape shape;
    for (const Cut& cut : cuts) shape.push_back(cut.count);
    ctx.set_output_shape(0, shape);
    const std::optional<SizeElements> all = CarriedSizes(input);
    if (!all || input.rank() != 1 || !IsKnown(shape)) return absl::OkStatus();
    SizeElements taken;
    for (int64_t i = 0; i < shape[0]; ++i)
      taken.push_back((*all)[cuts[0].start + i * cuts[0].step]);
    return ctx.set_output_sizes(0, taken);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Cuts cuts = *CutAxes(ctx);
    Shape strides = Strides(ctx.input(0).shape);
    int64_t first = 0;
    for (size_t axis = 0; axis < cuts.size(); ++axis) {
      first += cuts[axis].start * strides[axis];
      strides[axis] *= cuts[axis].step;
    }
    return CopyKernel({ctx.input(0).dtype, ctx.output(0).shape, strides}, first);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> batch_axis = ctx.SoleBatchAxis(0);
    const absl::StatusOr<Cuts> cuts = CutAxes(ctx);
    return batch_axis && cuts.ok() && (*cuts)[*batch_axis].is_whole ? batch_axis : std::nullopt;
  }

 private:
  using Cuts = absl::InlinedVector<Cut, 6>;

  // Returns one Cut per input axis.
  absl::StatusOr<Cuts> CutAxes(const NodeInfo& node) const {
    const Shape& shape = node.input(0).shape;
    for (const IntList* list : {&starts_, &ends_, &axes_, &steps_}) {
      RETURN_IF_ERROR(list->Check(node));
    }
    Cuts cuts(shape.size());
    const std::optional<SizeElements> starts = starts_.Elements(node);
    const std::optional<SizeElements> ends = ends_.Elements(node);
    std::optional<SizeElements> steps = steps_.Elements(node);
    std::optional<Shape> given_axes = axes_.Numbers(node);
    if (!starts || !ends || !steps || !given_axes) return cuts;
    const size_t count = starts->size();
    if (steps->empty()) steps->assign(count, {1, true});
    if (given_axes->empty()) given_axes = AllAxes(count);
    if (ends->size() != count || steps->size() != count || given_axes->size() != count) {
      return Invalid(
          "starts, ends, axes and steps must be equally long, but hold %d, %d, %d and %d numbers",
          count, ends->size(), given_axes->size(), steps->size());
    }
    ASSIGN_OR_RETURN(const Shape axes, ResolveAxes(*given_axes, std::ssize(shape)));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      cuts[axis] = {.count = shape[axis], .is_whole = true};
    }
    for (size_t i = 0; i < count; ++i) {
      if (Equals((*steps)[i], 0)) return Invalid("steps must not be 0, but element %d is", i);
      cuts[axes[i]] = CutAxis(shape[axes[i]], (*starts)[i], (*ends)[i], (*steps)[i]);
    }
    return cuts;
  }

  IntList starts_;
  IntList ends_;
  IntList axes_;
  IntList steps_{"steps", 4};
};

}  // namespace

void RegisterSliceOps(OperatorRegistry& ops) {
  ops.Add({.name = "Slice", .versions = {1, 10, 11, 13}, .make = FromNode<Slice>});
}

}  // namespace onnxd
