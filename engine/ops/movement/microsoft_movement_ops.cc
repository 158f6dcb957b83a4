// Data movement outside the standard. com.microsoft's Trilu, Range, Pad, Unique, ExpandDims and
// GatherND, and the retired DynamicSlice, came before ONNX's operators for the same jobs, and run
// as those. UnfoldTensor has no standard counterpart.
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;

// torch.Tensor.unfold: the axis counts sliding windows, and a new last axis runs along each.
class UnfoldTensor final : public Operator {
 public:
  explicit UnfoldTensor(NodeReader& node)
      : axis_(node.Int("dim", -1)), size_(node.Int("size")), step_(node.Int("step", 1)) {
    if (size_ < 1 || step_ < 1) {
      node.Refuse(Invalid("size and step must be positive, but are %d and %d", size_, step_));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    if (IsKnown(shape[axis]) && shape[axis] < size_) {
      return Invalid("size is %d, but axis %d has only %d elements", size_, axis, shape[axis]);
    }
    shape[axis] = IsKnown(shape[axis]) ? (shape[axis] - size_) / step_ + 1 : kUnknown;
    shape.push_back(size_);
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    const int axis = *ResolveAxis(axis_, x.rank());
    Shape strides = Strides(x.shape);
    strides.push_back(int64_t{strides[axis]});
    // A step beyond the axis is never taken, and could overflow.
    strides[axis] *= std::min(step_, x.dim(axis));
    return CopyKernel(simd::StridedCopy(x.dtype, ctx.output(0).shape, strides));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, axis_);
  }

 private:
  int64_t axis_;
  int64_t size_;
  int64_t step_;
};

OperatorOr MakeTrilu(NodeReader& node) {
  FunctionBody body("(X, k) => (Y)");
  body.Add("Y = Trilu <%s> (X, k)", ForwardAttributes(node, "int", {"upper"}));
  return std::move(body).Finish();
}

// The operands may be lists of one element, and delta is optional.
OperatorOr MakeRange(NodeReader& node) {
  FunctionBody body("(start, limit, delta) => (Y)");
  body.Ints("scalar", {});
  body.Float("one", 1);
  body.Add("first = Reshape(start, scalar) end = Reshape(limit, scalar)");
  body.Add("step = %s", node.has_input(2) ? "Reshape(delta, scalar)" : "CastLike(one, start)");
  body.Add("Y = Range(first, end, step)");
  return std::move(body).Finish();
}

// The pads may be one row of a matrix.
OperatorOr MakePad(NodeReader& node) {
  FunctionBody body("(data, pads, value) => (Y)");
  body.Ints("flat", {-1});
  body.Add("amounts = Reshape(pads, flat) Y = Pad <%s> (data, amounts, value)",
           ForwardAttributes(node, "string", {"mode"}));
  return std::move(body).Finish();
}

OperatorOr MakeUnique(NodeReader& /*node*/) {
  FunctionBody body("(X) => (Y, idx, counts)");
  body.Add("Y, first_places, idx, counts = Unique <sorted = 0> (X)");
  return std::move(body).Finish();
}

OperatorOr MakeExpandDims(NodeReader& node) {
  RETURN_IF_ERROR(CheckInputType(node, 1, "axis", {kInt32, kInt64}));
  FunctionBody body("(X, axis) => (Y)");
  body.Ints("one_element", {1});
  body.Add(R"(axis_int64 = Cast <to = 7> (axis)
              axes = Reshape(axis_int64, one_element)
              Y = Unsqueeze(X, axes))");
  return std::move(body).Finish();
}

OperatorOr MakeGatherNd(NodeReader& node) {
  RETURN_IF_ERROR(CheckInputType(node, 1, "indices", {kInt32, kInt64}));
  FunctionBody body("(data, indices) => (Y)");
  body.Add("indices_int64 = Cast <to = 7> (indices) Y = GatherND(data, indices_int64)");
  return std::move(body).Finish();
}

OperatorOr MakeDynamicSlice(NodeReader& /*node*/) {
  FunctionBody body("(data, starts, ends, axes) => (Y)");
  body.Add("Y = Slice(data, starts, ends, axes)");
  return std::move(body).Finish();
}

}  // namespace

void RegisterMicrosoftMovementOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, int min_inputs, int max_inputs,
                          OperatorOr (*make)(NodeReader&), int max_outputs = 1) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .min_inputs = min_inputs,
             .max_inputs = max_inputs,
             .max_outputs = max_outputs,
             .make = make});
  };
  add("Trilu", 1, 2, MakeTrilu);
  add("Range", 2, 3, MakeRange);
  add("Pad", 2, 3, MakePad);
  add("Unique", 1, 1, MakeUnique, 3);
  add("ExpandDims", 2, 2, MakeExpandDims);
  add("GatherND", 2, 2, MakeGatherNd);
  add("UnfoldTensor", 1, 1, FromNode<UnfoldTensor>);
  ops.Add({.name = "DynamicSlice",
           .versions = {1},
           .min_inputs = 3,
           .max_inputs = 4,
           .make = MakeDynamicSlice,
           .note = "Retired from ONNX."});
}

}  // namespace onnxd
