// Reduce*, ArgMax, ArgMin and the cumulative operators.
#include <algorithm>
#include <cmath>

#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

// The batch axis of a reduction's output, given which axes of its input are reduced.
std::optional<int> BatchAxisAfterReducing(const BatchContext& ctx, const AxisSet& reduced,
                                          bool keep_dims) {
  const std::optional<int> axis = ctx.SoleBatchAxis(0);
  if (!axis || reduced[*axis]) return std::nullopt;
  return *axis - (keep_dims ? 0 : std::count(reduced.begin(), reduced.begin() + *axis, true));
}

Shape ReducedShape(Dims shape, const AxisSet& reduced, bool keep_dims) {
  Shape result;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!reduced[axis] || keep_dims) result.push_back(reduced[axis] ? 1 : shape[axis]);
  }
  return result;
}

class Reduce final : public Operator {
 public:
  Reduce(Reducer reducer, NodeReader& node)
      : reducer_(reducer),
        axes_(node.Ints("axes")),
        keep_dims_(node.Bool("keepdims", true)),
        empty_means_none_(node.Bool("noop_with_empty_axes", false)) {}

  absl::Status Infer(InferContext& ctx) const override {
    const Shape& shape = ctx.input(0).shape;
    if (KnowsAxes(ctx)) {
      ASSIGN_OR_RETURN(const AxisSet reduced, Reduced(ctx));
      ctx.set_output_shape(0, ReducedShape(shape, reduced, keep_dims_));
      return absl::OkStatus();
    }
    // An axis may be named twice, so the length of a longer list does not say how many axes are
    // removed.
    if (!keep_dims_ && ctx.input(1).size() != 1) return absl::OkStatus();
    // A scalar's shape would count as fully known, and Infer would not be called again once the
    // axes are known.
    const int64_t rank = std::ssize(shape) - (keep_dims_ ? 0 : 1);
    if (rank > 0) ctx.set_output_shape(0, Shape(rank, kUnknown));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Reduction reduction(reducer_, ctx.input(0).dtype, ctx.input(0).shape, *Reduced(ctx));
    Kernel kernel = [reduction](RunContext& run) {
      reduction.Run(run.input<std::byte>(0), run.output<std::byte>(0), run.scratch(),
                    run.parallel());
      return absl::OkStatus();
    };
    return std::move(kernel).WithScratch(reduction.scratch_bytes());
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if (!KnowsAxes(ctx)) return std::nullopt;
    return BatchAxisAfterReducing(ctx, *Reduced(ctx), keep_dims_);
  }

  double Flops(const NodeInfo& node) const override { return node.input(0).size(); }

 private:
  static bool KnowsAxes(const NodeInfo& node) {
    return !node.has_input(1) || node.constant(1) != nullptr || node.input(1).size() == 0;
  }

  absl::StatusOr<AxisSet> Reduced(const NodeInfo& node) const {
    const Shape axes = node.constant(1) != nullptr ? node.constant(1)->ToInts()
                                                   : Shape(axes_.begin(), axes_.end());
    const int rank = node.input(0).rank();
    return axes.empty() ? AxisSet(rank, !empty_means_none_) : AxisSetOf(axes, rank);
  }

  Reducer reducer_;
  std::vector<int64_t> axes_;
  bool keep_dims_;
  bool empty_means_none_;
};

// A NaN counts as the extreme, as in NumPy.
class ArgExtreme final : public Operator {
 public:
  ArgExtreme(bool largest, NodeReader& node)
      : largest_(largest),
        axis_(node.Int("axis", 0)),
        keep_dims_(node.Bool("keepdims", true)),
        last_(node.Bool("select_last_index", false)) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const AxisSet reduced, Reduced(ctx));
    const Shape shape = ReducedShape(ctx.input(0).shape, reduced, keep_dims_);
    if (ctx.input(0).dim(axis_) == 0 && ElementCount(shape) > 0) {
      return Invalid("axis %d is empty, so it has no extreme element", axis_);
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    const AxisSplit split = SplitAt(x.shape, *ResolveAxis(axis_, x.rank()));
    return NumberTypes::Visit(x.dtype, [&]<typename T>() -> Kernel {
      return [this, split](RunContext& run) {
        const T* in = run.input<T>(0);
        auto* out = run.output<int64_t>(0);
        ForEachLine(split, run.parallel(), [&](int64_t line, int64_t first) {
          out[line] = Find(in + first, split.size, split.inner);
        });
        return absl::OkStatus();
      };
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisAfterReducing(ctx, *Reduced(ctx), keep_dims_);
  }

 private:
  absl::StatusOr<AxisSet> Reduced(const NodeInfo& node) const {
    return AxisSetOf(Shape{axis_}, node.input(0).rank());
  }

  template <typename T>
  int64_t Find(const T* line, int64_t size, int64_t stride) const {
    const int64_t step = last_ ? -1 : 1;
    int64_t best = last_ ? size - 1 : 0;
    T extreme = line[best * stride];
    for (int64_t i = best + step; i >= 0 && i < size && !IsNan(extreme); i += step) {
      const T x = line[i * stride];
      if (largest_ ? x <= extreme : x >= extreme) continue;
      best = i;
      extreme = x;
    }
    return best;
  }

  bool largest_;
  int64_t axis_;
  bool keep_dims_;
  bool last_;
};

class Cumulative final : public Operator {
 public:
  Cumulative(bool product, NodeReader& node)
      : product_(product),
        exclusive_(node.Bool("exclusive", false)),
        reverse_(node.Bool("reverse", false)) {}

  absl::Status Infer(InferContext& ctx) const override {
    if (SurelyDiffer(ctx.input(1).size(), 1)) {
      return Invalid("the axis must be one number, but its shape is %s",
                     ShapeString(ctx.input(1).shape));
    }
    if (const Tensor* axis = ctx.constant(1)) {
      RETURN_IF_ERROR(ResolveAxis(axis->IntAt(0), ctx.input(0).rank()).status());
    }
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return NumberTypes::Visit(ctx.input(0).dtype, [this]<typename T>() -> Kernel {
      return [this](RunContext& run) -> absl::Status {
        const Tensor& x = run.input_tensor(0);
        ASSIGN_OR_RETURN(const int axis, ResolveAxis(run.input_tensor(1).IntAt(0), x.rank()));
        const AxisSplit split = SplitAt(x.shape(), axis);
        T* out = run.output<T>(0);
        ForEachLine(split, run.parallel(), [&](int64_t /*line*/, int64_t first) {
          Accumulate(x.data<T>() + first, split.size, split.inner, out + first,
                     WorkMeter(run.parallel()));
        });
        return absl::OkStatus();
      };
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if (ctx.constant(1) == nullptr) return std::nullopt;
    return BatchAxisAfterReducing(ctx, *AxisSetOf(ctx.constant(1)->ToInts(), ctx.input(0).rank()),
                                  true);
  }

 private:
  template <typename T>
  void Accumulate(const T* in, int64_t size, int64_t stride, T* out, WorkMeter meter) const {
    T total = product_ ? 1 : 0;
    for (int64_t i = 0; i < size && !meter.ShouldStop(1); ++i) {
      const int64_t at = (reverse_ ? size - 1 - i : i) * stride;
      const T next = product_ ? WrappingMul(total, in[at]) : WrappingAdd(total, in[at]);
      out[at] = exclusive_ ? total : next;
      total = next;
    }
  }

  bool product_;
  bool exclusive_;
  bool reverse_;
};

class LogCumSumExp final : public Operator {
 public:
  explicit LogCumSumExp(NodeReader& node) : axis_(node.Int("axis", 0)) {}

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, ctx.input(0).shape);
    return ResolveAxis(axis_, ctx.input(0).rank()).status();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    const AxisSplit split = SplitAt(x.shape, *ResolveAxis(axis_, x.rank()));
    return FloatTypes::Visit(x.dtype, [split]<typename T>() -> Kernel {
      return [split](RunContext& run) {
        const T* in = run.input<T>(0);
        T* out = run.output<T>(0);
        ForEachLine(split, run.parallel(), [&](int64_t /*line*/, int64_t at) {
          double total = kBottom<double>;
          WorkMeter meter(run.parallel());
          for (int64_t i = 0; i < split.size && !meter.ShouldStop(8); ++i, at += split.inner) {
            total = LogAddExp(total, in[at]);
            out[at] = static_cast<T>(total);
          }
        });
        return absl::OkStatus();
      };
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, axis_);
  }

 private:
  // log(exp(a) + exp(b)), without overflow.
  static double LogAddExp(double a, double b) {
    const double larger = Larger(a, b);
    return std::isfinite(larger) ? larger + std::log1p(std::exp(-std::abs(a - b))) : larger;
  }

  int64_t axis_;
};

}  // namespace

void RegisterReduceOps(OperatorRegistry& ops) {
  using enum Reducer;
  const auto add = [&ops]<typename Op>(std::in_place_type_t<Op>, std::string_view name,
                                       const std::vector<int>& versions, auto variant,
                                       DTypeSet types = NumberTypes::kSet) {
    ops.Add({.name = name,
             .versions = versions,
             .types = types,
             .make = [variant](NodeReader& node) -> OperatorOr {
               return std::make_shared<Op>(variant, node);
             }});
  };
  constexpr auto kReduce = std::in_place_type<Reduce>;
  add(kReduce, "ReduceSum", {1, 11, 13}, kSum);
  add(kReduce, "ReduceMean", {1, 11, 13, 18}, kMean);
  add(kReduce, "ReduceProd", {1, 11, 13, 18}, kProduct);
  add(kReduce, "ReduceSumSquare", {1, 11, 13, 18}, kSumOfSquares);
  add(kReduce, "ReduceL1", {1, 11, 13, 18}, kL1);
  add(kReduce, "ReduceL2", {1, 11, 13, 18}, kL2);
  add(kReduce, "ReduceLogSum", {1, 11, 13, 18, 28}, kLogSum);
  add(kReduce, "ReduceLogSumExp", {1, 11, 13, 18, 28}, kLogSumExp);
  add(kReduce, "ReduceMin", {1, 11, 12, 13, 18, 20}, kMin, ReducibleTypes::kSet);
  add(kReduce, "ReduceMax", {1, 11, 12, 13, 18, 20}, kMax, ReducibleTypes::kSet);
  add(std::in_place_type<ArgExtreme>, "ArgMin", {1, 11, 12, 13}, false);
  add(std::in_place_type<ArgExtreme>, "ArgMax", {1, 11, 12, 13}, true);
  add(std::in_place_type<Cumulative>, "CumSum", {11, 14}, false);
  add(std::in_place_type<Cumulative>, "CumProd", {26}, true);
  ops.Add({.name = "LogCumSumExp",
           .versions = {29},
           .types = FloatTypes::kSet,
           .make = FromNode<LogCumSumExp>});
}

}  // namespace onnxd
