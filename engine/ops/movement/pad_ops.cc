// Operators that keep a region of a tensor and fill the rest: Pad, CenterCropPad and Trilu.
#include <algorithm>

#include "engine/base/memory.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/operands.h"
#include "engine/tensor/element_width.h"

namespace onnxd {
namespace {

constexpr int64_t kPadGrain = 32768;

enum class PadMode : uint8_t { kConstant, kReflect, kEdge, kWrap };

// One axis of the output: `before` added positions, then `kept` of the input's from `first` on,
// and added ones up to `size`.
struct PaddedAxis {
  int64_t size;
  int64_t before;
  int64_t first;
  int64_t kept;
  int64_t stride;

  // The input position that output position `at` reads; -1 for the constant.
  int64_t Source(int64_t at, PadMode mode) const {
    const int64_t offset = at - before;
    if (offset >= 0 && offset < kept) return first + offset;
    if (mode == PadMode::kConstant) return -1;
    if (mode == PadMode::kEdge || kept == 1) return offset < 0 ? first : first + kept - 1;
    const int64_t period = mode == PadMode::kWrap ? kept : 2 * (kept - 1);
    const int64_t phase = (offset % period + period) % period;
    return first + (phase < kept ? phase : period - phase);
  }
};

// The padding value: taken from an input, or else from these bits.
struct PadConstant {
  std::optional<int> input;
  uint64_t bits = 0;

  template <typename T>
  T Read(const RunContext& run) const {
    if (input) return *run.input<T>(*input);
    if constexpr (std::is_integral_v<T>) return static_cast<T>(bits);
    return T();
  }
};

// Negative amounts crop, and what is left is then padded.
class Padding {
 public:
  Padding(Dims from, Dims to, Dims before, PadMode mode) : mode_(mode) {
    const Shape strides = Strides(from);
    size_t changed_axes = 0;
    for (size_t i = 0; i < from.size(); ++i) {
      const int64_t added = std::clamp<int64_t>(before[i], 0, to[i]);
      const int64_t first = std::clamp<int64_t>(-before[i], 0, from[i]);
      axes_.push_back({to[i], added, first, std::min(from[i] - first, to[i] - added), strides[i]});
      if (before[i] != 0 || from[i] != to[i]) changed_axes = i + 1;
    }
    axes_.resize(changed_axes);
    run_ = ElementCount(to.subspan(changed_axes));
  }

  Kernel MakeKernel(DType dtype, PadConstant fill) && {
    if (axes_.empty()) return Kernel::View();
    return VisitWidth(dtype, [&]<typename T>() -> Kernel {
      return [padding = std::move(*this), fill](RunContext& run) {
        const int64_t count = run.output_tensor(0).size();
        const T constant = fill.Read<T>(run);
        RETURN_IF_ERROR(CheckCopiesFit(
            run.input_tensor(padding.mode_ == PadMode::kConstant ? fill.input.value_or(0) : 0),
            count));
        const int64_t length = padding.axes_.back().size * padding.run_;
        run.parallel().ForRanges(
            count / length, CeilDiv(kPadGrain, length), [&](int64_t begin, int64_t end, int) {
              for (int64_t line = begin; line < end; ++line) {
                padding.FillLine(run.input<T>(0), constant, line, run.output<T>(0) + line * length);
              }
            });
        return absl::OkStatus();
      };
    });
  }

 private:
  // A line is the last axis that changes, with all those after it.
  template <typename T>
  void FillLine(const T* from, const T& constant, int64_t line, T* to) const {
    const PaddedAxis& last = axes_.back();
    for (size_t i = axes_.size() - 1; i-- > 0; line /= axes_[i].size) {
      const int64_t source = axes_[i].Source(line % axes_[i].size, mode_);
      if (source < 0) return std::fill(to, to + last.size * run_, constant);
      from += source * axes_[i].stride;
    }
    const auto fill = [&](int64_t begin, int64_t end) {
      if (mode_ == PadMode::kConstant)
        return std::fill(to + begin * run_, to + end * run_, constant);
      for (int64_t at = begin; at < end; ++at) {
        std::copy_n(from + last.Source(at, mode_) * run_, run_, to + at * run_);
      }
    };
    fill(0, last.before);
    std::copy_n(from + last.first * run_, last.kept * run_, to + last.before * run_);
    fill(last.before + last.kept, last.size);
  }

  PadMode mode_;
  absl::InlinedVector<PaddedAxis, 4> axes_;
  int64_t run_;
};

class Pad final : public Operator {
 public:
  explicit Pad(NodeReader& node)
      : amounts_(node, node.version() == 1 ? "paddings" : "pads", node.version() < 11, 1),
        mode_(node.Choice<PadMode>("mode", {{"constant", PadMode::kConstant},
                                            {"reflect", PadMode::kReflect},
                                            {"edge", PadMode::kEdge},
                                            {"wrap", PadMode::kWrap}})),
        value_(node.Float("value", 0)) {}

  absl::Status Infer(InferContext& ctx) const override {
    if (value_ != 0 && !kRealTypes.contains(ctx.input(0).dtype)) {
      return Invalid("attribute \"value\" can pad only real numbers, but the input is %v",
                     ctx.input(0).dtype);
    }
    // An empty constant is a placeholder for the default.
    if (ctx.has_input(2) && ctx.input(2).size() != 0) {
      RETURN_IF_ERROR(CheckOneElement(ctx, 2, "constant_value"));
    }
    ASSIGN_OR_RETURN(const std::optional<SizeElements> amounts, Amounts(ctx));
    Shape shape = ctx.input(0).shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (amounts) {
        ASSIGN_OR_RETURN(shape[axis], PaddedSize(axis, shape[axis], (*amounts)[axis],
                                                 (*amounts)[axis + shape.size()]));
      } else {
        shape[axis] = kUnknown;
      }
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    Shape before;
    const SizeElements amounts = Amounts(ctx)->value_or(SizeElements());
    for (const SizeElement& amount : amounts) before.push_back(amount.value);
    PadConstant constant;
    if (ctx.has_input(2) && ctx.input(2).size() == 1) constant.input = 2;
    if (value_ != 0) simd::Convert(DType::kFloat32, &value_, 1, input.dtype, &constant.bits);
    return Padding(input.shape, ctx.output(0).shape, before, mode_)
        .MakeKernel(input.dtype, constant);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> batch_axis = ctx.SoleBatchAxis(0);
    const std::optional<SizeElements> amounts = Amounts(ctx).value_or(std::nullopt);
    if (!batch_axis || !amounts) return std::nullopt;
    const bool untouched = Equals((*amounts)[*batch_axis], 0) &&
                           Equals((*amounts)[*batch_axis + ctx.input(0).rank()], 0);
    return untouched ? batch_axis : std::nullopt;
  }

 private:
  // The begin pads of all the input's axes, then the end pads.
  absl::StatusOr<std::optional<SizeElements>> Amounts(const NodeInfo& node) const {
    const int rank = node.input(0).rank();
    RETURN_IF_ERROR(amounts_.Check(node));
    RETURN_IF_ERROR(axes_.Check(node));
    const std::optional<SizeElements> given = amounts_.Elements(node);
    const std::optional<Shape> given_axes = axes_.given(node) ? axes_.Numbers(node) : AllAxes(rank);
    if (!given || !given_axes) return std::nullopt;
    ASSIGN_OR_RETURN(const Shape axes, ResolveAxes(*given_axes, rank));
    if (given->size() != 2 * axes.size()) {
      return Invalid("pads must hold %d numbers, two for each axis, but holds %d", 2 * axes.size(),
                     given->size());
    }
    SizeElements all(2 * rank, {0, true});
    for (size_t i = 0; i < axes.size(); ++i) {
      all[axes[i]] = (*given)[i];
      all[axes[i] + rank] = (*given)[i + axes.size()];
    }
    return all;
  }

  absl::StatusOr<int64_t> PaddedSize(size_t axis, int64_t size, SizeElement before,
                                     SizeElement after) const {
    if (!before.known || !after.known) return kUnknown;
    for (const int64_t amount : {before.value, after.value}) {
      if (amount < -kMaxElements || amount > kMaxElements) {
        return Invalid("the padding %d of axis %d is beyond any tensor's size", amount, axis);
      }
    }
    if (!IsKnown(size)) return before.value + after.value == 0 ? size : kUnknown;
    const int64_t padded = size + before.value + after.value;
    const int64_t kept =
        size + std::min<int64_t>(before.value, 0) + std::min<int64_t>(after.value, 0);
    if (padded < 0) {
      return Invalid("pads %d and %d remove more than the %d elements of axis %d", before.value,
                     after.value, size, axis);
    }
    if (padded > 0 && kept <= 0 && mode_ != PadMode::kConstant) {
      return Invalid("axis %d has no element left to pad with, which only mode \"constant\" allows",
                     axis);
    }
    return padded;
  }

  IntList amounts_;
  IntList axes_{"axes", 3};
  PadMode mode_;
  // Until opset 11 the constant is an attribute.
  float value_;
};

class CenterCropPad final : public Operator {
 public:
  explicit CenterCropPad(NodeReader& node) : axes_(node, "axes", true, 0) {}

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const Shape axes, Axes(ctx));
    RETURN_IF_ERROR(sizes_.Check(ctx));
    ASSIGN_OR_RETURN(const std::optional<Shape> sizes, sizes_.Sizes(ctx));
    if (sizes && sizes->size() != axes.size()) {
      return Invalid("shape must hold %d sizes, one for each axis, but holds %d", axes.size(),
                     sizes->size());
    }
    for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = sizes ? (*sizes)[i] : kUnknown;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Shape& from = ctx.input(0).shape;
    const Shape& to = ctx.output(0).shape;
    Shape before;
    for (size_t i = 0; i < from.size(); ++i) before.push_back((to[i] - from[i]) / 2);
    return Padding(from, to, before, PadMode::kConstant).MakeKernel(ctx.input(0).dtype, {});
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> batch_axis = ctx.SoleBatchAxis(0);
    return batch_axis && std::ranges::count(*Axes(ctx), *batch_axis) == 0 ? batch_axis
                                                                          : std::nullopt;
  }

 private:
  absl::StatusOr<Shape> Axes(const NodeInfo& node) const {
    const int rank = node.input(0).rank();
    return axes_.given(node) ? ResolveAxes(*axes_.Numbers(node), rank) : AllAxes(rank);
  }

  IntList sizes_{"shape", 1};
  IntList axes_;
};

class Trilu final : public Operator {
 public:
  explicit Trilu(NodeReader& node) : upper_(node.Bool("upper", true)) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 2));
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "k"));
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return VisitWidth(ctx.input(0).dtype, [&]<typename T>() -> Kernel {
      return [this](RunContext& run) {
        const Tensor& input = run.input_tensor(0);
        const int64_t rows = input.dim(-2);
        const int64_t columns = input.dim(-1);
        const int64_t k = run.has_input(1) ? std::clamp(*run.input<int64_t>(1), -rows, columns) : 0;
        WorkMeter meter(run.parallel());
        for (int64_t line = 0; line < input.size() / columns && !meter.ShouldStop(columns);
             ++line) {
          const T* from = input.data<T>() + line * columns;
          T* to = run.output<T>(0) + line * columns;
          const int64_t edge = std::clamp<int64_t>(line % rows + k + (upper_ ? 0 : 1), 0, columns);
          if (upper_) {
            std::copy(from + edge, from + columns, std::fill_n(to, edge, T()));
          } else {
            std::fill(std::copy_n(from, edge, to), to + columns, T());
          }
        }
        return absl::OkStatus();
      };
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.batch_axis(0) < ctx.input(0).rank() - 2 ? ctx.SoleBatchAxis(0) : std::nullopt;
  }

 private:
  bool upper_;
};

}  // namespace

void RegisterPadOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "Pad", .versions = {1, 2, 11, 13, 18, 19, 21, 23, 24, 25}, .make = FromNode<Pad>});
  ops.Add({.name = "CenterCropPad", .versions = {18}, .make = FromNode<CenterCropPad>});
  ops.Add({.name = "Trilu", .versions = {14}, .make = FromNode<Trilu>});
}

}  // namespace onnxd
