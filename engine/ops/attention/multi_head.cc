#include "engine/ops/attention/multi_head.h"

#include <algorithm>
#include <cmath>

#include "engine/kernels/movement/transpose.h"
#include "engine/ops/elementwise/broadcast_loop.h"

namespace onnxd {
namespace {

template <typename T>
Shape StridesOf(const simd::HeadArray<T>& array) {
  return {array.batch_stride, array.head_stride, array.row_stride, array.column_stride};
}

void CopyHeads(const Heads& sizes, const simd::HeadArray<const float>& from,
               const simd::HeadArray<float>& to, Parallel& parallel) {
  const Shape shape = {sizes.batch, sizes.heads, sizes.rows, sizes.depth};
  if (ElementCount(shape) == 0) return;
  simd::StridedCopy(DType::kFloat32, shape, StridesOf(from), StridesOf(to))
      .Run(from.data, to.data, parallel);
}

}  // namespace

absl::StatusOr<Heads> Heads::Of(std::string_view name, Dims shape, int64_t heads) {
  if (shape.size() == 4) return Heads{shape[0], shape[1], shape[2], shape[3], false};
  if (shape.size() != 3) return Invalid("%s must have 3 or 4 axes, but has %d", name, shape.size());
  if (heads < 1 || heads > kMaxElements || (IsKnown(shape[2]) && shape[2] % heads != 0)) {
    return Invalid("%s has shape %s, whose last axis cannot be cut into %d heads", name,
                   ShapeString(shape), heads);
  }
  const Heads cut = {shape[0], heads, shape[1], IsKnown(shape[2]) ? shape[2] / heads : kUnknown,
                     true};
  RETURN_IF_ERROR(CheckElementCount(Shape{cut.batch, cut.heads, cut.rows, cut.depth}));
  return cut;
}

Shape Heads::shape() const {
  return joined ? Shape{batch, rows, MultiplySizes(heads, depth)}
                : Shape{batch, heads, rows, depth};
}

absl::StatusOr<MultiHead> MultiHead::Of(const Heads& query, const Heads& key, const Heads& value,
                                        std::optional<Dims> past_key,
                                        std::optional<Dims> past_value) {
  RETURN_IF_ERROR(CheckShape("the key, cut into heads,",
                             Shape{key.batch, key.heads, key.rows, key.depth},
                             Shape{query.batch, key.heads, key.rows, query.depth}));
  RETURN_IF_ERROR(CheckShape("the value, cut into heads,",
                             Shape{value.batch, value.heads, value.rows, value.depth},
                             Shape{query.batch, key.heads, key.rows, value.depth}));
  if (key.heads == 0 ||
      (IsKnown(key.heads) && IsKnown(query.heads) && query.heads % key.heads != 0)) {
    return Invalid("the query's heads must be a multiple of the key's %d", key.heads);
  }
  if (past_key.has_value() != past_value.has_value()) {
    return Invalid("the past keys and the past values must be given together");
  }
  if (!past_key) return MultiHead(query, key, value, 0);
  RETURN_IF_ERROR(
      CheckShape("the past key", *past_key, Shape{key.batch, key.heads, kUnknown, key.depth}));
  const int64_t past_rows = (*past_key)[2];
  RETURN_IF_ERROR(CheckShape("the past value", *past_value,
                             Shape{key.batch, key.heads, past_rows, value.depth}));
  return MultiHead(query, key, value, past_rows);
}

simd::AttentionSizes MultiHead::sizes() const {
  return {query_.batch, query_.heads, query_.rows, keys(), query_.depth, value_.depth};
}

double MultiHead::Flops() const {
  return 2.0 * static_cast<double>(ElementCount(ScoresShape())) *
         static_cast<double>(query_.depth + value_.depth);
}

absl::Status MultiHead::Run(simd::AttentionArgs args, Cache key_cache, Cache value_cache,
                            RunContext& run) const {
  std::vector<Tensor> temporaries;
  const auto append = [&](const Heads& fresh, Cache cache,
                          simd::HeadArray<const float>& array) -> absl::Status {
    if (cache.present == nullptr && past_rows_ == 0) return absl::OkStatus();
    const Heads present = Present(fresh);
    if (cache.present == nullptr) {
      ASSIGN_OR_RETURN(temporaries.emplace_back(),
                       Tensor::Allocate(DType::kFloat32, present.shape()));
      cache.present = temporaries.back().mutable_data<float>();
    }
    const Heads past = {fresh.batch, fresh.heads, past_rows_, fresh.depth, false};
    CopyHeads(past, past.Over(cache.past), present.Over(cache.present), run.parallel());
    CopyHeads(fresh, array, present.Over(cache.present + past_rows_ * fresh.depth), run.parallel());
    array = present.Over<const float>(cache.present);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(append(key_, key_cache, args.key));
  RETURN_IF_ERROR(append(value_, value_cache, args.value));
  args.sizes = sizes();
  args.group = query_.heads / key_.heads;
  if (args.scale == 0)
    args.scale = 1 / std::sqrt(static_cast<float>(std::max<int64_t>(query_.depth, 1)));
  args.output = Output().Over(run.output<float>(0));
  simd::Attend(args, run.scratch<float>(), run.parallel());
  return absl::OkStatus();
}

simd::HeadArray<const float> BroadcastHeads(const Tensor& tensor) {
  const Shape strides = BroadcastStrides(tensor.shape(), 4);
  return {tensor.data<float>(), strides[0], strides[1], strides[2], strides[3]};
}

std::optional<Dims> OptionalShape(const NodeInfo& node, int input) {
  return node.has_input(input) ? std::optional<Dims>(node.input(input).shape) : std::nullopt;
}

absl::Status CheckInputTypes(const NodeInfo& node, DType dtype, std::initializer_list<int> inputs) {
  for (const int i : inputs) {
    if (node.has_input(i) && node.input(i).dtype != dtype) {
      return Unsupported("input %d must be %v, but is %v", i, dtype, node.input(i).dtype);
    }
  }
  return absl::OkStatus();
}

bool RowsLead(const BatchContext& ctx, std::initializer_list<int> inputs) {
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    const bool listed = ctx.has_input(i) && std::ranges::count(inputs, i) > 0;
    if (ctx.batch_axis(i) != (listed ? 0 : BatchContext::kNoBatchAxis)) return false;
  }
  return true;
}

}  // namespace onnxd
