// Sequences and optionals.
#include <functional>

#include "engine/graph/operator_registry.h"
#include "engine/ops/control/body.h"
#include "engine/ops/control/stacker.h"

namespace onnxd {
namespace {

// These operators pass tensors on without computing, so each is just a pair of functions: one
// infers the result, and the other makes it.
class Handles final : public Operator {
 public:
  using Describe = std::function<absl::StatusOr<ValueInfo>(const NodeInfo&)>;
  using Compute = std::function<absl::StatusOr<Value>(const RunContext&)>;

  Handles(Describe describe, Compute compute)
      : describe_(std::move(describe)), compute_(std::move(compute)) {}

  bool InfersWithoutRanks() const override { return true; }
  double Flops(const NodeInfo& /*node*/) const override { return 0; }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const ValueInfo info, describe_(ctx));
    ctx.set_output(0, info);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) -> absl::Status {
      ASSIGN_OR_RETURN(const Value result, compute_(run));
      return run.SetOutput(0, result);
    };
  }

 private:
  Describe describe_;
  Compute compute_;
};

OperatorOr Make(Handles::Describe describe, Handles::Compute compute) {
  return std::make_shared<Handles>(std::move(describe), std::move(compute));
}

ValueInfo As(ValueKind kind, const ValueInfo& info) {
  ValueInfo result = info.WithoutContent();
  result.kind = kind;
  result.optional = false;
  return result;
}

// A position among `count` items, or just after the last if `may_append`. By default the last.
absl::StatusOr<int64_t> Position(const RunContext& run, int input, bool may_append) {
  const int64_t count = std::ssize(run.input_value(0).items());
  const int64_t last = may_append ? count : count - 1;
  if (last < 0) return Invalid("the sequence is empty");
  if (!run.has_input(input)) return last;
  ASSIGN_OR_RETURN(const int64_t position, SingleValue(run.input_value(input), "the position"));
  if (position < -count || position > last) {
    return Invalid("position %d is outside [%d, %d]", position, -count, last);
  }
  return position < 0 ? position + count : position;
}

OperatorOr MakeEmpty(NodeReader& node) {
  const DType type = node.Has("dtype") ? node.ElementType("dtype") : DType::kFloat32;
  return Make([type](const NodeInfo&) { return ValueInfo::Unranked(type, ValueKind::kSequence); },
              [type](const RunContext&) { return Value::Sequence(type, {}); });
}

OperatorOr MakeConstruct(NodeReader& /*node*/) {
  return Make(
      [](const NodeInfo& node) -> absl::StatusOr<ValueInfo> {
        ValueInfo item = node.input(0);
        for (int i = 1; i < node.num_inputs(); ++i) {
          ASSIGN_OR_RETURN(item, EitherOf(item, node.input(i)));
        }
        return As(ValueKind::kSequence, item);
      },
      [](const RunContext& run) {
        std::vector<Tensor> items(run.num_inputs());
        for (int i = 0; i < run.num_inputs(); ++i) items[i] = run.input_tensor(i);
        return Value::Sequence(run.input_tensor(0).dtype(), std::move(items));
      });
}

OperatorOr MakeInsert(NodeReader& /*node*/) {
  return Make(
      [](const NodeInfo& node) {
        return EitherOf(node.input(0), As(ValueKind::kSequence, node.input(1)));
      },
      [](const RunContext& run) -> absl::StatusOr<Value> {
        ASSIGN_OR_RETURN(const int64_t position, Position(run, 2, true));
        return run.input_value(0).WithItem(position, run.input_tensor(1));
      });
}

OperatorOr MakeErase(NodeReader& /*node*/) {
  return Make([](const NodeInfo& node) { return node.input(0); },
              [](const RunContext& run) -> absl::StatusOr<Value> {
                ASSIGN_OR_RETURN(const int64_t position, Position(run, 1, false));
                return run.input_value(0).WithoutItem(position);
              });
}

OperatorOr MakeAt(NodeReader& /*node*/) {
  return Make([](const NodeInfo& node) { return As(ValueKind::kTensor, node.input(0)); },
              [](const RunContext& run) -> absl::StatusOr<Value> {
                ASSIGN_OR_RETURN(const int64_t position, Position(run, 1, false));
                return run.input_value(0).items()[position];
              });
}

OperatorOr MakeLength(NodeReader& /*node*/) {
  return Make([](const NodeInfo&) { return ValueInfo::Of(DType::kInt64, {}); },
              [](const RunContext& run) -> absl::StatusOr<Value> {
                return Tensor::Scalar<int64_t>(std::ssize(run.input_value(0).items()));
              });
}

// The lengths of the parts: those listed in `split` or, if it is a scalar, equal parts of that
// length, of which the last may be shorter.
absl::StatusOr<Shape> PartLengths(const Tensor* split, int64_t size) {
  if (split != nullptr && split->rank() > 0) {
    Shape lengths = split->ToInts();
    int64_t total = 0;
    for (const int64_t length : lengths) total = AddSizes(total, std::max(length, kUnknown));
    if (split->rank() == 1 && total == size) return lengths;
    return Invalid("split must list lengths that add up to %d, but is %s", size,
                   ShapeString(lengths));
  }
  const int64_t length = split != nullptr ? split->IntAt(0) : 1;
  if (length <= 0) return Invalid("split must be positive, but is %d", length);
  // An empty tensor may be very long on this axis.
  ASSIGN_OR_RETURN(const Reservation item_memory, Reservation::Make(size / length * 256));
  Shape lengths(size / length, length);
  if (size % length != 0) lengths.push_back(size % length);
  return lengths;
}

OperatorOr MakeSplit(NodeReader& node) {
  const int64_t axis = node.Int("axis");
  const bool keeps_axis = node.Bool("keepdims") || node.has_input(1);
  return Make(
      [=](const NodeInfo& node) -> absl::StatusOr<ValueInfo> {
        ValueInfo item = As(ValueKind::kSequence, node.input(0));
        if (!item.has_rank) return item;
        ASSIGN_OR_RETURN(const int position, ResolveAxis(axis, item.rank()));
        item.shape[position] = node.has_input(1) ? kUnknown : 1;
        if (!keeps_axis) item.shape.erase(item.shape.begin() + position);
        return item;
      },
      [=](const RunContext& run) -> absl::StatusOr<Value> {
        const Tensor& whole = run.input_tensor(0);
        ASSIGN_OR_RETURN(const int position, ResolveAxis(axis, whole.rank()));
        ASSIGN_OR_RETURN(
            const Shape lengths,
            PartLengths(run.has_input(1) ? &run.input_tensor(1) : nullptr, whole.dim(position)));
        std::vector<Tensor> items;
        int64_t start = 0;
        for (const int64_t length : lengths) {
          RETURN_IF_ERROR(run.CheckInterrupt());
          Shape shape = whole.shape();
          shape[position] = length;
          if (!keeps_axis) shape.erase(shape.begin() + position);
          ASSIGN_OR_RETURN(items.emplace_back(), CutTensor(whole, position, start, shape));
          start += length;
        }
        return Value::Sequence(whole.dtype(), std::move(items));
      });
}

OperatorOr MakeConcat(NodeReader& node) {
  const int64_t axis = node.Int("axis");
  const bool new_axis = node.Bool("new_axis");
  return Make(
      [=](const NodeInfo& node) -> absl::StatusOr<ValueInfo> {
        ValueInfo joined = As(ValueKind::kTensor, node.input(0));
        if (!joined.has_rank) return joined;
        if (new_axis) {
          ASSIGN_OR_RETURN(joined.shape, WithNewAxis(joined.shape, axis, kUnknown));
          return joined;
        }
        ASSIGN_OR_RETURN(const int position, ResolveAxis(axis, joined.rank()));
        joined.shape[position] = kUnknown;
        return joined;
      },
      [=](const RunContext& run) -> absl::StatusOr<Value> {
        return JoinTensors(run.input_value(0).items(), axis, new_axis, run);
      });
}

OperatorOr MakeOptional(NodeReader& node) {
  const ValueInfo type = node.Type("type");
  if (!node.has_input(0) && type.dtype == DType::kUndefined) {
    return Invalid("it needs an input or the attribute \"type\", but has neither");
  }
  return Make(
      [type](const NodeInfo& node) {
        ValueInfo info = node.has_input(0) ? node.input(0) : type;
        info.optional = true;
        return info;
      },
      [](const RunContext& run) { return run.has_input(0) ? run.input_value(0) : Value(); });
}

OperatorOr MakeHasElement(NodeReader& /*node*/) {
  return Make([](const NodeInfo&) { return ValueInfo::Of(DType::kBool, {}); },
              [](const RunContext& run) -> absl::StatusOr<Value> {
                return Tensor::Scalar(run.has_input(0) && !run.input_value(0).is_none());
              });
}

OperatorOr MakeGetElement(NodeReader& /*node*/) {
  return Make([](const NodeInfo& node) { return As(node.input(0).kind, node.input(0)); },
              [](const RunContext& run) -> absl::StatusOr<Value> {
                if (run.input_value(0).is_none()) return Invalid("the optional is empty");
                return run.input_value(0);
              });
}

}  // namespace

void RegisterSequenceOptionalOps(OperatorRegistry& ops) {
  ops.Add({.name = "SequenceEmpty", .versions = {11}, .make = MakeEmpty});
  ops.Add({.name = "SequenceConstruct", .versions = {11}, .make = MakeConstruct});
  ops.Add({.name = "SequenceInsert", .versions = {11}, .make = MakeInsert});
  ops.Add({.name = "SequenceErase", .versions = {11}, .make = MakeErase});
  ops.Add({.name = "SequenceAt", .versions = {11}, .make = MakeAt});
  ops.Add({.name = "SequenceLength", .versions = {11}, .make = MakeLength});
  ops.Add({.name = "SplitToSequence", .versions = {11, 24}, .make = MakeSplit});
  ops.Add({.name = "ConcatFromSequence", .versions = {11}, .make = MakeConcat});
  ops.Add({.name = "Optional", .versions = {15, 28}, .make = MakeOptional});
  ops.Add({.name = "OptionalHasElement", .versions = {15, 18, 28}, .make = MakeHasElement});
  ops.Add({.name = "OptionalGetElement", .versions = {15, 18, 28}, .make = MakeGetElement});
}

}  // namespace onnxd
