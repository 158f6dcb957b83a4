#pragma once

#include <optional>

#include "engine/graph/operator.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/ops/common/epilogue.h"

namespace onnxd {

// MatMul, Gemm and whatever is fused into them:
//   activation(alpha * A * B + beta * bias + residual)
// A and B are stacks of matrices that broadcast, or vectors, as in NumPy's matmul. The bias and the
// residual are optional, and broadcast with A * B. A residual and an activation need float32.
class MatMulOperator final : public Operator, public EpilogueOperator {
 public:
  enum Input : uint8_t { kA, kB, kBias, kResidual };

  struct Options {
    // Whether to transpose the last two axes of A, and of B.
    bool transpose_a = false;
    bool transpose_b = false;
    float alpha = 1;
    float beta = 1;
    simd::Activation activation;
    // Gemm takes only matrices, and a bias that does not enlarge the result.
    bool is_gemm = false;
    // From opset 29, only B of a Gemm must be a matrix.
    bool a_has_any_rank = false;
  };

  explicit MatMulOperator(const Options& options) : options_(options) {}

  const Options& options() const { return options_; }

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

  bool HasActivation() const override { return !options_.activation.is_none(); }
  bool FuseActivation(const simd::Activation& activation, Node& node) const override;
  bool FuseResidual(const Graph& graph, ValueId residual, Node& node) const override;

 private:
  Options options_;
  // The packed B; nullopt until a constant B is bound.
  std::optional<simd::PackedWeights> weights_;
};

}  // namespace onnxd
