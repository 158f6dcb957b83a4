// Matrix products and determinants.
#include <cmath>

#include "engine/graph/operator_registry.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/matmul/matmul.h"

namespace onnxd {
namespace {

using Options = MatMulOperator::Options;

class Det final : public Operator {
 public:
  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    if (x.rank() < 2 || SurelyDiffer(x.dim(-2), x.dim(-1))) {
      return Invalid("the last two axes must make square matrices");
    }
    ctx.set_output_shape(0, Dims(x.shape).first(x.rank() - 2));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t size = ctx.input(0).dim(-1);
    Kernel kernel = FloatTypes::Visit(ctx.input(0).dtype, [size]<typename T>() -> Kernel {
      return [size](RunContext& run) -> absl::Status {
        const T* in = run.input<T>(0);
        for (T& result : run.output_tensor(0).mutable_values<T>()) {
          std::copy_n(std::exchange(in, in + size * size), size * size, run.scratch<double>());
          ASSIGN_OR_RETURN(result, Eliminate(run.scratch<double>(), size, run));
        }
        return absl::OkStatus();
      };
    });
    return std::move(kernel).WithScratch(size * size * sizeof(double));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override {
    const std::optional<int> rows = ctx.SoleBatchAxis(0);
    return rows && *rows < ctx.output(output).rank() ? rows : std::nullopt;
  }

 private:
  // Gaussian elimination with partial pivoting. The determinant is the product of the pivots.
  static absl::StatusOr<double> Eliminate(double* matrix, int64_t size, const RunContext& run) {
    double product = 1;
    for (int64_t k = 0; k < size && product != 0; ++k) {
      if (k % 16 == 15) RETURN_IF_ERROR(run.CheckInterrupt());
      double* const pivot = matrix + k * size;
      double* const end = matrix + size * size;
      double* best = pivot;
      for (double* row = pivot; row < end; row += size) {
        if (std::abs(row[k]) > std::abs(best[k])) best = row;
      }
      if (best != pivot) std::swap_ranges(pivot, pivot + size, best);
      product *= best != pivot ? -pivot[k] : pivot[k];
      for (double* row = pivot + size; row < end; row += size) {
        const double factor = row[k] / pivot[k];
        for (int64_t i = k + 1; i < size; ++i) row[i] -= factor * pivot[i];
      }
    }
    return product;
  }
};

Options ReadTransposesAndAlpha(NodeReader& node) {
  return {.transpose_a = node.Bool("transA", false),
          .transpose_b = node.Bool("transB", false),
          .alpha = node.Float("alpha", 1)};
}

Options ReadGemm(NodeReader& node) {
  // Before opset 7 it had to allow what C's shape says anyway.
  node.Ignore("broadcast");
  Options options = ReadTransposesAndAlpha(node);
  options.beta = node.Float("beta", 1);
  options.is_gemm = true;
  return options;
}

OperatorOr MakeMatMul(NodeReader& /*node*/) { return std::make_shared<MatMulOperator>(Options()); }
OperatorOr MakeGemm(NodeReader& node) { return std::make_shared<MatMulOperator>(ReadGemm(node)); }

OperatorOr MakeFusedMatMul(NodeReader& node) {
  const Options options = ReadTransposesAndAlpha(node);
  if (node.Bool("transBatchA", false) + node.Bool("transBatchB", false) > 0) {
    return Unsupported("transBatchA and transBatchB must be 0");
  }
  return std::make_shared<MatMulOperator>(options);
}

OperatorOr MakeFusedGemm(NodeReader& node) {
  using simd::Activation;
  Options options = ReadGemm(node);
  node.Ignore("activation_gamma");
  options.activation = node.Choice<Activation>(
      "activation",
      {{"", Activation()},
       {"Relu", Activation::Relu()},
       {"Sigmoid", Activation::Sigmoid()},
       {"Tanh", Activation::Tanh()},
       {"LeakyRelu", Activation::LeakyRelu(node.Float("activation_alpha", 0.01f))},
       {"HardSigmoid", Activation::HardSigmoid(node.Float("activation_alpha", 0.2f),
                                               node.Float("activation_beta", 0.5f))}});
  return std::make_shared<MatMulOperator>(options);
}

}  // namespace

void RegisterMatmulOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "MatMul", .versions = {1, 9, 13}, .types = NumberTypes::kSet, .make = MakeMatMul});
  ops.Add({.name = "Gemm",
           .versions = {1, 6, 7, 9, 11, 13},
           .types = NumberTypes::kSet,
           .make = MakeGemm});
  ops.Add({.name = "Det",
           .versions = {11, 22},
           .types = FloatTypes::kSet,
           .make = [](NodeReader&) -> OperatorOr { return std::make_shared<Det>(); }});
  ops.Add({.name = "FusedMatMul",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = FloatTypes::kSet,
           .min_inputs = 2,
           .max_inputs = 2,
           .make = MakeFusedMatMul,
           .note = "Without transBatchA and transBatchB."});
  ops.Add({.name = "FusedGemm",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kFloat32},
           .min_inputs = 2,
           .max_inputs = 3,
           .make = MakeFusedGemm,
           .note = "With Relu, LeakyRelu, Sigmoid, HardSigmoid or Tanh."});
}

}  // namespace onnxd
