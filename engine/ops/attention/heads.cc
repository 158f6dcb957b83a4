#include "engine/ops/attention/heads.h"

#include <algorithm>
#include <cmath>

#include "engine/ops/reduction/reduction.h"

namespace onnxd {

absl::StatusOr<Heads> Heads::Of(std::string_view name, Dims shape, int64_t heads) {
  if (shape.size() == 4) return Heads{shape[0], shape[1], shape[2], shape[3], false};
  if (shape.size() != 3) return Invalid("%s must have 3 or 4 axes, but has %d", name, shape.size());
  if (heads < 1 || heads > kMaxElements || (IsKnown(shape[2]) && shape[2] % heads != 0)) {
    return Invalid("%s has shape %s, whose last axis cannot be cut into %d heads", name,
                   ShapeString(shape), heads);
  }
  const int64_t head_size = IsKnown(shape[2]) ? shape[2] / heads : kUnknown;
  RETURN_IF_ERROR(CheckElementCount(Shape{shape[0], heads, shape[1], head_size}));
  return Heads{shape[0], heads, shape[1], head_size, true};
}

Heads Heads::Unpack(int64_t first, int64_t count, int64_t step) const {
  Heads part = {batch, count, tokens, head_size, true};
  part.packing = {MultiplySizes(first, head_size), MultiplySizes(step, head_size), hidden_size()};
  return part;
}

Shape Heads::shape() const {
  return token_major ? Shape{batch, tokens, hidden_size()} : Shape{batch, heads, tokens, head_size};
}

absl::StatusOr<Operand> MapHeads(const Operand& operand, Parallel& parallel,
                                 absl::FunctionRef<void(int64_t, const float*, float*)> function) {
  const Heads sizes = operand.sizes.Dense();
  ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(DType::kFloat32, sizes.shape()));
  if (result.size() == 0) return Operand{sizes, result};
  const simd::HeadArray<const float> in = operand.array();
  const simd::HeadArray<float> out = sizes.Over(result.mutable_data<float>());
  ForEachLine({sizes.batch * sizes.tokens, sizes.hidden_size(), 1}, parallel,
              [&](int64_t line, int64_t /*first*/) {
                const int64_t sample = line / sizes.tokens;
                const int64_t token = line % sizes.tokens;
                for (int64_t head = 0; head < sizes.heads; ++head)
                  function(head, in.At(sample, head, token), out.At(sample, head, token));
              });
  return Operand{sizes, result};
}

float ScaleOrDefault(float scale, int64_t head_size) {
  return scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(std::max<int64_t>(head_size, 1)));
}

int64_t ReadHeadCount(NodeReader& node, std::string_view name) {
  const int64_t count = node.Int(name);
  if (count >= 1 && count <= kMaxElements) return count;
  if (node.Has(name)) node.Refuse(Invalid("%s must be a positive size, but is %d", name, count));
  return 1;
}

std::optional<Dims> OptionalShape(const NodeInfo& node, int input) {
  return node.has_input(input) ? std::optional<Dims>(node.input(input).shape) : std::nullopt;
}

Tensor OptionalInput(const RunContext& run, int input) {
  return run.has_input(input) ? run.input_tensor(input) : Tensor();
}

Tensor OptionalOutput(RunContext& run, int output) {
  return run.has_output(output) ? run.output_tensor(output) : Tensor();
}

int64_t KnownLength(const NodeInfo& node, int input) {
  const std::optional<ValueInfo::Elements> elements = node.input(input).Sizes();
  if (!elements || elements->size() != 1 || !elements->front().known) return kUnknown;
  return std::max(elements->front().value, kUnknown);
}

absl::Status CheckInputTypes(const NodeInfo& node, DType dtype, std::initializer_list<int> inputs) {
  for (const int i : inputs) {
    if (node.has_input(i) && node.input(i).dtype != dtype) {
      return Unsupported("input %d must be %v, but is %v", i, dtype, node.input(i).dtype);
    }
  }
  return absl::OkStatus();
}

bool IsPerSample(const NodeInfo& node, int input) {
  return node.has_input(input) && node.input(input).rank() == 4 && node.input(input).dim(0) != 1;
}

std::optional<int> LeadingBatchAxis(const BatchContext& ctx, std::initializer_list<int> inputs) {
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    const bool listed = ctx.has_input(i) && std::ranges::count(inputs, i) > 0;
    if (ctx.batch_axis(i) != (listed ? 0 : BatchContext::kNoBatchAxis)) return std::nullopt;
  }
  return 0;
}

}  // namespace onnxd
