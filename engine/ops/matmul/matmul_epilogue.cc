// Epilogue fusion for MatMulOperator.
#include "engine/ops/matmul/matmul.h"

namespace onnxd {

bool MatMulOperator::FuseActivation(const simd::Activation& activation, Node& node) const {
  Options options = options_;
  options.activation = activation;
  node.op = std::make_shared<MatMulOperator>(options);
  return true;
}

// The bias and the residual both broadcast, so a term of any shape can be either. A constant goes
// to the bias if that input is unused, where later rewrites can still scale it.
bool MatMulOperator::FuseResidual(const Graph& graph, ValueId residual, Node& node) const {
  if (!graph.values[residual].constant && AddInput(node, kResidual, residual)) return true;
  if (!AddInput(node, kBias, residual)) return AddInput(node, kResidual, residual);
  Options options = options_;
  options.beta = 1;
  options.is_gemm = false;
  node.op = std::make_shared<MatMulOperator>(options);
  return true;
}

}  // namespace onnxd
