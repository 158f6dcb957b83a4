// MatMul and Gemm.
#include "engine/graph/operator_registry.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/matmul/matmul.h"

namespace onnxd {
namespace {

using Options = MatMulOperator::Options;

OperatorOr MakeMatMul(NodeReader& /*node*/) { return std::make_shared<MatMulOperator>(Options()); }

OperatorOr MakeGemm(NodeReader& node) {
  // An attribute from before opset 7. It is redundant, since C's shape implies it.
  node.Ignore("broadcast");
  Options options = {.transpose_a = node.Bool("transA", false),
                     .transpose_b = node.Bool("transB", false),
                     .alpha = node.Float("alpha", 1)};
  options.beta = node.Float("beta", 1);
  options.is_gemm = true;
  options.a_has_any_rank = node.version() >= 29;
  return std::make_shared<MatMulOperator>(options);
}

}  // namespace

void RegisterMatmulOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "MatMul", .versions = {1, 9, 13}, .types = NumberTypes::kSet, .make = MakeMatMul});
  ops.Add({.name = "Gemm",
           .versions = {1, 6, 7, 9, 11, 13, 29},
           .types = NumberTypes::kSet,
           .make = MakeGemm});
}

}  // namespace onnxd
