// What the 8-bit matrix products and convolutions share. Each computes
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

// A quantized value's scale and zero point always follow it.
enum class Role : uint8_t {
  kA,
  kAScale,
  kAZero,
  kB,
  kBScale,
  kBZero,
  // One for each column: int32 to add to the sums, or float32.
  kBias,
  // With these the result is quantized. Without them it is float32, or int32 if B has no scale.
  kYScale,
  kYZero,
  // Of the result's shape and type. A quantized result is added to it once it has been rounded, and
  // the sum is quantized anew.
  kAddend,
  kAddendScale,
  kAddendZero,
  kSumScale,
  kSumZero,
};
inline constexpr int kRoleCount = static_cast<int>(Role::kSumZero) + 1;

class MatMulForm {
 public:
  // Each role at the input of its own number.
  MatMulForm();
  // The roles of a node's inputs, in order.
  MatMulForm(std::initializer_list<Role> inputs);

  // Past the end of any node's inputs if there is none.
  int operator[](Role role) const { return inputs_[static_cast<int>(role)]; }

  DType OutputType(const NodeInfo& node) const;

  // Checks every operand but for the shapes of A and B. B's scale and zero point may have the shape
  // `per_column` and A's the shape `per_row`, or be vectors as long as the last axis of the one and
  // the last but one of the other. An empty shape allows only a single value.
  absl::Status Check(const NodeInfo& node, Dims output, Dims per_column, Dims per_row) const;

  // For BatchAxis, given that A has rows on `axis` of the output: whether no other operand mixes
  // them.
  bool KeepsRows(const BatchContext& ctx, int axis) const;

  // A constant zero point near the bottom of the range tells of a ReLU or its like.
  simd::Int8Spread SpreadOfA(const NodeInfo& node) const;

  // Where in the operands one call of the kernel works.
  struct Part {
    // Among those of A's and of B's matrices, one after the other.
    int64_t row = 0;
    int64_t column = 0;
    // The first element of the output.
    int64_t output = 0;
  };
  // The operands' part of the kernel's arguments: all but the rows of A, B itself and the stride.
  simd::Int8GemmArgs Arguments(RunContext& run, const Part& part) const;

  float alpha = 1;
  simd::Activation activation;

 private:
  std::array<int, kRoleCount> inputs_;
};

// How rewrites see either kind of operator.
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
