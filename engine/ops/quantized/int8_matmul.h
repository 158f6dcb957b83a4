#pragma once

#include <memory>

#include "engine/ops/quantized/int8_operator.h"

namespace onnxd {

// Implements every matmul of int8 or uint8 operands. Shapes are as in MatMul. A float32 A is first
// quantized as DynamicQuantizeLinear would.
class Int8MatMul final : public Operator, public Int8Operator {
 public:
  explicit Int8MatMul(const MatMulForm& form, bool transpose_a = false, bool transpose_b = false)
      : form_(form), transpose_a_(transpose_a), transpose_b_(transpose_b) {}

  const MatMulForm& form() const override { return form_; }
  OperatorPtr WithForm(const MatMulForm& form) const override;

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  struct Sizes;

  Sizes Measure(const NodeInfo& node) const;
  absl::StatusOr<simd::PackedInt8> Pack(const Tensor& b, int64_t matrix, simd::Int8Spread a) const;
  absl::Status Run(const Sizes& sizes, RunContext& run) const;

  MatMulForm form_;
  // Transposition is supported only for 2-D operands.
  bool transpose_a_;
  bool transpose_b_;
  // The packed B; null unless B is a single constant matrix and has been bound.
  std::shared_ptr<const simd::PackedInt8> weights_;
};

}  // namespace onnxd
