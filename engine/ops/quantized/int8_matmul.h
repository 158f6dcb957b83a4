#pragma once

#include <memory>

#include "engine/ops/quantized/int8_operator.h"

namespace onnxd {

// Every matrix product of 8-bit operands. Shapes are as in MatMul. A float32 A is first quantized
// as DynamicQuantizeLinear would.
class ByteMatMul final : public Operator, public QuantizedProduct {
 public:
  explicit ByteMatMul(const ProductForm& form, bool transpose_a = false, bool transpose_b = false)
      : form_(form), transpose_a_(transpose_a), transpose_b_(transpose_b) {}

  const ProductForm& form() const override { return form_; }
  OperatorPtr WithForm(const ProductForm& form) const override;

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override;
  std::optional<int> RowAxis(const RowContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  struct Sizes;

  Sizes Measure(const NodeInfo& node) const;
  absl::StatusOr<simd::PackedBytes> Pack(const Tensor& b, int64_t matrix, simd::ByteSpread a) const;
  absl::Status Run(const Sizes& sizes, RunContext& run) const;

  ProductForm form_;
  // Only for matrices.
  bool transpose_a_;
  bool transpose_b_;
  // B, if it is one constant matrix and has been bound.
  std::shared_ptr<const simd::PackedBytes> weights_;
};

}  // namespace onnxd
