#include "engine/ops/attention/fused_attention.h"

#include "engine/kernels/attention/attention.h"
#include "engine/ops/elementwise/broadcast_loop.h"

namespace onnxd {
namespace {

using Input = FusedAttention::Input;

Shape Permuted(Dims values, Dims permutation) {
  Shape result;
  for (const int64_t axis : permutation) result.push_back(values[axis]);
  return result;
}

// With 3 axes the batch size is 1.
template <typename T>
simd::HeadArray<T> ArrayWith(Shape strides) {
  strides.insert(strides.begin(), 4 - strides.size(), 0);
  return {nullptr, strides[0], strides[1], strides[2], strides[3]};
}

struct Geometry {
  // The result's shape before the output permutation.
  Shape result;
  simd::AttentionSizes sizes;
};

absl::StatusOr<Geometry> Measure(const FusedAttention::Options& options, const NodeInfo& node) {
  const size_t rank = options.output_permutation.size();
  std::array<Shape, 3> shapes;
  for (const int i : {Input::kQuery, Input::kKeys, Input::kValues}) {
    if (node.input(i).shape.size() != rank) return Invalid("input %d must have %d axes", i, rank);
    shapes[i] = Permuted(node.input(i).shape, options.input_permutations[i]);
  }
  const auto multiply = [rank](Dims a, Dims b) -> absl::StatusOr<Shape> {
    if (a.size() != rank || SurelyDiffer(a[rank - 1], b[rank - 2])) {
      return Invalid("attention cannot multiply %s by %s", ShapeString(a), ShapeString(b));
    }
    ASSIGN_OR_RETURN(Shape product, Broadcast(a.first(rank - 2), b.first(rank - 2)));
    product.insert(product.end(), {a[rank - 2], b[rank - 1]});
    return product;
  };
  ASSIGN_OR_RETURN(Shape scores, multiply(shapes[Input::kQuery], shapes[Input::kKeys]));
  for (int i = Input::kFirstMask; i < node.num_inputs(); ++i) {
    ASSIGN_OR_RETURN(scores, Broadcast(scores, node.input(i).shape));
  }
  RETURN_IF_ERROR(CheckElementCount(scores));
  ASSIGN_OR_RETURN(const Shape result, multiply(scores, shapes[Input::kValues]));
  return Geometry{result,
                  {rank == 4 ? result[0] : 1, result[rank - 3], result[rank - 2], scores.back(),
                   shapes[Input::kQuery].back(), result.back()}};
}

}  // namespace

absl::Status FusedAttention::Infer(InferContext& ctx) const {
  ASSIGN_OR_RETURN(const Geometry geometry, Measure(options_, ctx));
  ctx.set_output_shape(0, Permuted(geometry.result, options_.output_permutation));
  return absl::OkStatus();
}

Kernel FusedAttention::Prepare(const PrepareContext& ctx) const {
  const int rank = ctx.output(0).rank();
  const auto operand = [&](int i) {
    return ArrayWith<const float>(
        Permuted(BroadcastStrides(ctx.input(i).shape, rank), options_.input_permutations[i]));
  };
  const Shape stored_strides = Strides(ctx.output(0).shape);
  Shape output_strides(rank);
  for (int axis = 0; axis < rank; ++axis)
    output_strides[options_.output_permutation[axis]] = stored_strides[axis];

  simd::AttentionArgs planned = {
      .sizes = Measure(options_, ctx)->sizes,
      .query = operand(kQuery),
      .key = operand(kKeys),
      .value = operand(kValues),
      .output = ArrayWith<float>(output_strides),
      .scale = options_.scale,
      .operand_scale = options_.operand_scale,
      .zero_rows = options_.nan_as_zero ? simd::ZeroRows::kAnyNan : simd::ZeroRows::kNone};
  std::swap(planned.key.row_stride, planned.key.column_stride);
  planned.sizes.strided = planned.key.column_stride != 1 || planned.value.column_stride != 1;
  for (int i = kFirstMask; i < ctx.num_inputs(); ++i) {
    const Shape strides = BroadcastStrides(ctx.input(i).shape, rank);
    const Fill fill = options_.fills[i - kFirstMask].value_or(Fill{});
    planned.masks.push_back(
        {ArrayWith<const float>(strides), ArrayWith<const bool>(strides), fill.when, fill.value});
  }

  Kernel kernel = [this, planned](RunContext& run) {
    simd::AttentionArgs args = planned;
    args.query.data = run.input<float>(kQuery);
    args.key.data = run.input<float>(kKeys);
    args.value.data = run.input<float>(kValues);
    for (int i = 0; i < std::ssize(args.masks); ++i) {
      if (options_.fills[i]) {
        args.masks[i].condition.data = run.input<bool>(kFirstMask + i);
      } else {
        args.masks[i].bias.data = run.input<float>(kFirstMask + i);
      }
    }
    args.output.data = run.output<float>(0);
    simd::Attend(args, run.scratch(), run.parallel());
    return absl::OkStatus();
  };
  return std::move(kernel).WithScratch(simd::AttentionScratchBytes(planned.sizes, ctx.workers()));
}

double FusedAttention::Flops(const NodeInfo& node) const {
  const simd::AttentionSizes sizes = Measure(options_, node)->sizes;
  return 2.0 * static_cast<double>(sizes.batch * sizes.heads * sizes.queries) *
         static_cast<double>(sizes.keys) *
         static_cast<double>(sizes.head_size + sizes.value_head_size);
}

}  // namespace onnxd
