// What the int8 matmuls and convolutions share. Each computes
//   activation(alpha * (A - a_zero) * a_scale * (B - b_zero) * b_scale + bias + addend)
// and they differ in which of those operands they have, and at which input.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "engine/graph/operator.h"
#include "engine/kernels/int8/gemm.h"
#include "engine/ops/common/epilogue.h"

namespace onnxd {

// What an input is for. A quantized value's role is always followed by its scale's and zero
// point's.
enum class Role : uint8_t {
  kA,
  kAScale,
  kAZero,
  kB,
  kBScale,
  kBZero,
  // One bias per column: int32 to add to the sums, or float32.
  kBias,
  // With an output scale and zero point, the result is quantized. Without them it is float32, or
  // int32 if B has no scale.
  kYScale,
  kYZero,
  // Of the result's shape and type. A quantized result is added to it once it has been rounded, and
  // the sum is requantized.
  kAddend,
  kAddendScale,
  kAddendZero,
  kSumScale,
  kSumZero,
};
inline constexpr int kRoleCount = static_cast<int>(Role::kSumZero) + 1;

class MatMulForm {
 public:
  // Input i has role i.
  MatMulForm();
  // The roles of a node's inputs, in order.
  MatMulForm(std::initializer_list<Role> inputs);

  // The index of the input with this role; past the end of any node's inputs if there is none.
  int operator[](Role role) const { return inputs_[static_cast<int>(role)]; }

  DType OutputType(const NodeInfo& node) const;

  // Checks the operands, except for the shapes of A and B. B's scale and zero point may have the
  // shape `per_column` ([..., 1, N]) or be a vector of N. A's may have the shape `per_row`
  // ([..., M, 1]) or be a vector of M. A single value always fits, and an empty shape allows no
  // more.
  absl::Status Check(const NodeInfo& node, Dims output, Dims per_column, Dims per_row) const;

  // For BatchAxis, given that A's batch axis is `axis` of the output: true if no other operand
  // mixes the samples.
  bool KeepsSamplesApart(const BatchContext& ctx, int axis) const;

  // A constant zero point near the bottom of the range means that A is mostly small, as after a
  // ReLU.
  simd::Int8Spread SpreadOfA(const NodeInfo& node) const;

  // The offsets at which one call of the kernel starts.
  struct Part {
    // Counted through all of A's stacked matrices, and through all of B's.
    int64_t row = 0;
    int64_t column = 0;
    // The first element of the output.
    int64_t output = 0;
  };
  // The kernel's arguments, except for A's data, B and the strides, which the caller sets.
  simd::Int8GemmArgs Arguments(RunContext& run, const Part& part) const;

  float alpha = 1;
  simd::Activation activation;

 private:
  std::array<int, kRoleCount> inputs_;
};

// The interface through which rewrites access both int8 matmuls and int8 convolutions.
class Int8Operator : public EpilogueOperator {
 public:
  virtual const MatMulForm& form() const = 0;
  virtual OperatorPtr WithForm(const MatMulForm& form) const = 0;

  bool HasActivation() const final { return !form().activation.is_none(); }
  bool FuseActivation(const simd::Activation& activation, Node& node) const final;
  bool FuseResidual(const Graph& graph, ValueId residual, Node& node) const final;

 private:
  // A node that computes the same as `node` and then `activation`, with an input for every role.
  Node NodeWithAllRoles(const Node& node, const simd::Activation& activation) const;
};

}  // namespace onnxd
