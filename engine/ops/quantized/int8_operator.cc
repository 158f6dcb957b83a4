#include "engine/ops/quantized/int8_operator.h"

#include <limits>
#include <numeric>

#include "engine/ops/quantized/linear_quantizer.h"

namespace onnxd {
namespace {

using enum Role;

constexpr std::array<std::string_view, kRoleCount> kNames = {
    "the first operand",  "the first operand's scale",  "the first operand's zero point",
    "the second operand", "the second operand's scale", "the second operand's zero point",
    "the bias",           "the output's scale",         "the output's zero point",
    "the addend",         "the addend's scale",         "the addend's zero point",
    "the sum's scale",    "the sum's zero point"};

bool MayBe(Dims a, Dims b) { return std::ranges::equal(a, b, std::not_fn(SurelyDiffer)); }

// The index of the scale or zero point for row or column `i`. The tensor may hold a single value,
// the values for one matrix, or those for every matrix of a stack.
int64_t Position(const Tensor& tensor, int64_t i) {
  return tensor.size() <= 1 ? 0 : i % tensor.size();
}

}  // namespace

MatMulForm::MatMulForm() { std::iota(inputs_.begin(), inputs_.end(), 0); }

MatMulForm::MatMulForm(std::initializer_list<Role> inputs) {
  inputs_.fill(std::numeric_limits<int>::max());
  int input = 0;
  for (const Role role : inputs) inputs_[static_cast<int>(role)] = input++;
}

DType MatMulForm::OutputType(const NodeInfo& node) const {
  const MatMulForm& at = *this;
  if (!node.has_input(at[kYScale])) {
    return node.has_input(at[kBScale]) ? DType::kFloat32 : DType::kInt32;
  }
  const int zero = at[node.has_input(at[kSumScale]) ? kSumZero : kYZero];
  return node.has_input(zero) ? node.input(zero).dtype : DType::kUint8;
}

absl::Status MatMulForm::Check(const NodeInfo& node, Dims output, Dims per_column,
                               Dims per_row) const {
  const MatMulForm& at = *this;
  const auto check_type = [&](Role role, DTypeSet allowed) {
    if (!node.has_input(at[role]) || allowed.contains(node.input(at[role]).dtype)) {
      return absl::OkStatus();
    }
    const DType type = node.input(at[role]).dtype;
    const std::string text = absl::StrFormat(
        "%s must be %s, but is %v", kNames[static_cast<int>(role)], allowed.ToString(), type);
    return StoredBits(type) == 8 && IsFloat(type) ? Unsupported("%s", text) : Invalid("%s", text);
  };
  const auto check_shape = [&](Role role, Dims full, int vector_axis) {
    if (!node.has_input(at[role])) return absl::OkStatus();
    const ValueInfo& info = node.input(at[role]);
    if (!SurelyDiffer(info.size(), 1)) return absl::OkStatus();
    const std::string_view name = kNames[static_cast<int>(role)];
    if (full.empty()) {
      return Unsupported("%s must be one value, but has shape %s", name, ShapeString(info.shape));
    }
    const int64_t length = full[std::ssize(full) + vector_axis];
    const bool is_vector = info.dim(info.rank() == 1 ? 0 : vector_axis) == info.size();
    if (MayBe(info.shape, full) || (is_vector && !SurelyDiffer(info.size(), length))) {
      return absl::OkStatus();
    }
    return Invalid("%s must be one value or have shape %s, but has shape %s", name,
                   ShapeString(Shape{length}), ShapeString(info.shape));
  };

  // A node with a scale for B and none for A quantizes a float32 A dynamically.
  const bool dynamic = node.has_input(at[kBScale]) && !node.has_input(at[kAScale]);
  RETURN_IF_ERROR(check_type(kA, dynamic ? DTypeSet{DType::kFloat32} : kInt8Types));
  for (const Role role : {kB, kYZero, kSumZero}) RETURN_IF_ERROR(check_type(role, kInt8Types));
  RETURN_IF_ERROR(check_type(kAZero, {node.input(at[kA]).dtype}));
  RETURN_IF_ERROR(check_type(kBZero, {node.input(at[kB]).dtype}));
  RETURN_IF_ERROR(check_type(kBias, {DType::kInt32, DType::kFloat32}));
  for (const Role role : {kAScale, kBScale, kYScale, kAddendScale, kSumScale}) {
    RETURN_IF_ERROR(check_type(role, {DType::kFloat32}));
  }
  for (const Role role : {kAScale, kAZero}) RETURN_IF_ERROR(check_shape(role, per_row, -2));
  for (const Role role : {kBScale, kBZero}) RETURN_IF_ERROR(check_shape(role, per_column, -1));
  RETURN_IF_ERROR(check_shape(kBias, per_column.last(per_column.empty() ? 0 : 1), -1));
  for (const Role role : {kYScale, kYZero, kAddendScale, kAddendZero, kSumScale, kSumZero}) {
    RETURN_IF_ERROR(check_shape(role, {}, 0));
  }
  if (!node.has_input(at[kAddend])) return absl::OkStatus();
  if (!MayBe(node.input(at[kAddend]).shape, output)) {
    return Invalid("the addend must have the output's shape, %s", ShapeString(output));
  }
  return check_type(kAddend, node.has_input(at[kYScale]) ? kInt8Types : DTypeSet{DType::kFloat32});
}

bool MatMulForm::KeepsSamplesApart(const BatchContext& ctx, int axis) const {
  const MatMulForm& at = *this;
  if (ctx.input(at[kA]).dtype == DType::kFloat32) return false;
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    if (!ctx.has_input(i) || i == at[kA]) continue;
    if (ctx.batch_axis(i) != (i == at[kAddend] ? axis : BatchContext::kNoBatchAxis)) return false;
    if ((i == at[kAScale] || i == at[kAZero]) && ctx.input(i).size() != 1) return false;
  }
  return true;
}

simd::Int8Spread MatMulForm::SpreadOfA(const NodeInfo& node) const {
  constexpr int kNearBottom = 24;
  const Tensor* zero = node.constant((*this)[kAZero]);
  const bool small = zero != nullptr && zero->size() == 1 && kInt8Types.contains(zero->dtype()) &&
                     zero->IntAt(0) + (zero->dtype() == DType::kInt8 ? 128 : 0) <= kNearBottom;
  return small ? simd::Int8Spread::kMostlySmall : simd::Int8Spread::kAny;
}

simd::Int8GemmArgs MatMulForm::Arguments(RunContext& run, const Part& part) const {
  const MatMulForm& at = *this;
  const auto operand = [&](Role role) {
    return run.has_input(at[role]) ? &run.input_tensor(at[role]) : nullptr;
  };
  const auto quantization = [&](Role scale_role, Role zero_role, const Tensor* values) {
    const Tensor* scale = operand(scale_role);
    const Tensor* zero = operand(zero_role);
    if (values == nullptr) values = zero;
    return simd::Int8Quantization{
        scale == nullptr ? 1 : scale->data<float>()[Position(*scale, part.row)],
        zero == nullptr ? 0 : static_cast<int32_t>(zero->IntAt(Position(*zero, part.row))),
        values != nullptr && values->dtype() == DType::kInt8};
  };
  const auto per_column = [&]<typename T>(Role role, simd::PerColumn<T>& to) {
    const Tensor* tensor = operand(role);
    if (tensor == nullptr) return;
    to = {tensor->data<T>() + Position(*tensor, part.column), tensor->size() > 1};
  };

  Tensor& y = run.output_tensor(0);
  simd::Int8GemmArgs args = {.a_quantization = quantization(kAScale, kAZero, operand(kA)),
                             .c = y.mutable_data() + part.output * ElementSize(y.dtype())};
  args.a_quantization.scale *= alpha;
  per_column(kBZero, args.b_zeros);
  simd::Int8Epilogue& epilogue = args.epilogue;
  epilogue.type = y.dtype();
  epilogue.activation = activation;
  per_column(kBScale, epilogue.b_scales);
  if (operand(kBias) != nullptr && operand(kBias)->dtype() == DType::kInt32) {
    per_column(kBias, epilogue.int_bias);
  } else {
    per_column(kBias, epilogue.bias);
  }
  epilogue.output = quantization(kYScale, kYZero, nullptr);
  if (const Tensor* addend = operand(kAddend)) {
    epilogue.addend = addend->data() + part.output * ElementSize(y.dtype());
    epilogue.addend_quantization = quantization(kAddendScale, kAddendZero, addend);
    epilogue.product = std::exchange(epilogue.output, quantization(kSumScale, kSumZero, nullptr));
  }
  return args;
}

}  // namespace onnxd
