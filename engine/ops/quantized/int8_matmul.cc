#include "engine/ops/quantized/int8_matmul.h"

#include "engine/graph/evaluate.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/ops/common/strided_offset.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/matmul/matmul.h"
#include "engine/ops/quantized/linear_quantizer.h"

namespace onnxd {
namespace {

using enum Role;

// An operand as a stack of matrices, after any transposition.
struct Stack {
  Stack(Dims shape, bool transposed, bool vector_is_row)
      : leading(shape.begin(), shape.end() - std::min<size_t>(shape.size(), 2)),
        rows(shape.size() > 1 ? shape[shape.size() - 2] : 1),
        columns(shape.back()) {
    if (shape.size() > 1 ? transposed : !vector_is_row) std::swap(rows, columns);
  }

  Shape With(int64_t new_rows, int64_t new_columns) const {
    Shape shape = leading;
    shape.insert(shape.end(), {new_rows, new_columns});
    return shape;
  }

  Shape leading;
  int64_t rows;
  int64_t columns;
};

}  // namespace

// The kernel is called once for each index into the shape `calls`.
struct Int8MatMul::Sizes {
  Shape calls;
  // A's strides count blocks of `rows` rows, and B's count matrices.
  Shape a_strides;
  Shape b_strides;
  int64_t rows;
  int64_t k;
  int64_t columns;
  // The scratch bytes for a quantized or transposed copy of A. The kernel's scratch follows.
  int64_t copy_bytes;
};

OperatorPtr Int8MatMul::WithForm(const MatMulForm& form) const {
  return std::make_shared<Int8MatMul>(form, transpose_a_, transpose_b_);
}

DType Int8MatMul::OutputType(const NodeInfo& node, int /*output*/) const {
  return form_.OutputType(node);
}

absl::Status Int8MatMul::Infer(InferContext& ctx) const {
  const ValueInfo a = ValueInfo::Of(DType::kFloat32, ctx.input(form_[kA]).shape);
  const ValueInfo b = ValueInfo::Of(DType::kFloat32, ctx.input(form_[kB]).shape);
  ValueInfo y;
  const MatMulOperator same_shape({.transpose_a = transpose_a_,
                                   .transpose_b = transpose_b_,
                                   .is_gemm = transpose_a_ || transpose_b_,
                                   .a_has_any_rank = !transpose_a_});
  RETURN_IF_ERROR(InferOutputs(same_shape, std::array{&a, &b}, std::array{&y}));
  const Stack a_stack(a.shape, transpose_a_, true);
  const Stack b_stack(b.shape, transpose_b_, false);
  RETURN_IF_ERROR(
      form_.Check(ctx, y.shape, b_stack.With(1, b_stack.columns), a_stack.With(a_stack.rows, 1)));
  ctx.set_output_shape(0, y.shape);
  return absl::OkStatus();
}

Int8MatMul::Sizes Int8MatMul::Measure(const NodeInfo& node) const {
  const ValueInfo& a_info = node.input(form_[kA]);
  Stack a(a_info.shape, transpose_a_, true);
  Stack b(node.input(form_[kB]).shape, transpose_b_, false);
  const auto varies = [&](Role role) {
    return node.has_input(form_[role]) && node.input(form_[role]).size() != 1;
  };
  if (varies(kAScale) || varies(kAZero)) {
    // The kernel takes one scale and zero point for A, so each row gets a call of its own.
    a.leading.push_back(std::exchange(a.rows, 1));
    b.leading.push_back(1);
  } else if (ElementCount(b.leading) == 1) {
    a.rows *= ElementCount(std::exchange(a.leading, {}));
  }
  const Shape calls = *Broadcast(a.leading, b.leading);
  const bool copies = transpose_a_ || a_info.dtype == DType::kFloat32;
  return {calls,
          BroadcastStrides(a.leading, std::ssize(calls)),
          BroadcastStrides(b.leading, std::ssize(calls)),
          a.rows,
          a.columns,
          b.columns,
          copies ? RoundUp(a_info.size(), kAlignment) : 0};
}

absl::StatusOr<simd::PackedInt8> Int8MatMul::Pack(const Tensor& b, int64_t matrix,
                                                  simd::Int8Spread a) const {
  const Stack stack(b.shape(), transpose_b_, false);
  return simd::PackedInt8::Pack(
      {b.data<uint8_t>() + matrix * stack.rows * stack.columns, b.dtype() == DType::kInt8,
       stack.rows, stack.columns, transpose_b_ ? 1 : stack.columns, transpose_b_ ? stack.rows : 1},
      a);
}

absl::Status Int8MatMul::Run(const Sizes& sizes, RunContext& run) const {
  const Tensor& a_tensor = run.input_tensor(form_[kA]);
  const auto* a = sizes.copy_bytes > 0 ? run.scratch<uint8_t>() : a_tensor.data<uint8_t>();
  std::optional<simd::Int8Quantization> dynamic;
  if (a_tensor.dtype() == DType::kFloat32) {
    dynamic = QuantizeDynamically(a_tensor.values<float>(), run.scratch<uint8_t>(), run.parallel());
  } else if (transpose_a_ && a_tensor.size() > 0) {
    simd::Transpose(a_tensor.dtype(), a_tensor.data(), a_tensor.shape(), Shape{1, 0}, run.scratch(),
                    run.parallel());
  }
  simd::PackedInt8 packed;
  int64_t packed_matrix = -1;
  const int64_t calls = ElementCount(sizes.calls);
  for (int64_t call = 0; call < calls; ++call) {
    const int64_t row = StridedOffset(sizes.calls, sizes.a_strides, call) * sizes.rows;
    const int64_t matrix = StridedOffset(sizes.calls, sizes.b_strides, call);
    if (weights_ == nullptr && std::exchange(packed_matrix, matrix) != matrix) {
      ASSIGN_OR_RETURN(packed, Pack(run.input_tensor(form_[kB]), matrix, simd::Int8Spread::kAny));
    }
    simd::Int8GemmArgs args =
        form_.Arguments(run, {row, matrix * sizes.columns, call * sizes.rows * sizes.columns});
    args.rows = sizes.rows;
    args.a = a + row * sizes.k;
    args.a_stride = sizes.k;
    args.a_quantization = dynamic.value_or(args.a_quantization);
    args.b = weights_ != nullptr ? weights_.get() : &packed;
    args.c_stride = sizes.columns;
    simd::Int8Gemm(args, run.scratch() + sizes.copy_bytes, run.parallel());
    RETURN_IF_ERROR(run.CheckInterrupt());
  }
  return absl::OkStatus();
}

Kernel Int8MatMul::Prepare(const PrepareContext& ctx) const {
  const Sizes sizes = Measure(ctx);
  return Kernel([this, sizes](RunContext& run) { return Run(sizes, run); })
      .WithScratch(sizes.copy_bytes +
                   simd::Int8GemmScratchBytes({sizes.rows, sizes.k, sizes.columns}, ctx.workers()));
}

absl::StatusOr<Binding> Int8MatMul::BindConstants(const NodeInfo& node) const {
  const Tensor* b = node.constant(form_[kB]);
  if (b == nullptr || !kInt8Types.contains(b->dtype()) || b->rank() != 2 || b->size() == 0) {
    return Binding{};
  }
  ASSIGN_OR_RETURN(simd::PackedInt8 packed, Pack(*b, 0, form_.SpreadOfA(node)));
  auto bound = std::make_shared<Int8MatMul>(*this);
  bound->weights_ = std::make_shared<simd::PackedInt8>(std::move(packed));
  return Binding{bound, {form_[kB]}};
}

std::optional<int> Int8MatMul::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  const int axis = ctx.batch_axis(form_[kA]);
  const bool keeps = axis != BatchContext::kNoBatchAxis && axis < ctx.input(form_[kA]).rank() - 1 &&
                     !transpose_a_ && ctx.input(form_[kB]).rank() <= 2;
  return keeps && form_.KeepsSamplesApart(ctx, axis) ? std::optional(axis) : std::nullopt;
}

double Int8MatMul::Flops(const NodeInfo& node) const {
  return 2.0 * node.output(0).size() *
         Stack(node.input(form_[kA]).shape, transpose_a_, true).columns;
}

}  // namespace onnxd
