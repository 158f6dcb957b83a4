#include <algorithm>
#include <cmath>

#include "engine/ops/matmul/matmul.h"
#include "engine/ops/normalization/batch_norm.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/epilogue.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

// An editable copy of a matmul node and its options.
struct MatMulNode {
  explicit MatMulNode(const Node& original)
      : node(original), options(original.As<MatMulOperator>()->options()) {
    node.inputs.resize(MatMulOperator::kResidual + 1, kNoValue);
  }

  bool has(MatMulOperator::Input input) const { return node.inputs[input] != kNoValue; }

  ValueId AddTo(GraphPatch& patch) {
    node.op = std::make_shared<MatMulOperator>(options);
    return patch.AddNode(std::move(node))[0];
  }

  Node node;
  MatMulOperator::Options options;
};

// A matmul into which more can be fused.
Pattern Linear(const Capture& matmul) {
  return matmul.If([](const GraphEditor& graph, ValueId value) {
    return FusableProducer(graph, value, IsAnyOf<MatMulOperator>) != nullptr;
  });
}

bool HasEpilogue(const Node& node) {
  return node.As<MatMulOperator>() != nullptr || IsOp(node, "com.microsoft.MatMulNBits");
}

// A Gemm with beta 0 ignores its C. If a residual enlarged the result, the kernel would compute
// 0 * C instead, which is NaN where C is infinite.
bool TakesResidual(const Node& node) {
  const auto* matmul = node.As<MatMulOperator>();
  if (matmul == nullptr) return HasEpilogue(node);
  return matmul->options().beta != 0 || InputOf(node, MatMulOperator::kBias) == kNoValue;
}

// Packing a transposed B costs the same as packing a plain one.
Rewrite FoldTranspose() {
  const Capture b("b");
  const Capture transposed("transposed");
  const Pattern operand = Op("Transpose", b).As(transposed);
  return {
      .name = "fold-transpose-into-matmul",
      .pattern = AnyOf({Op("MatMul", AnyValue(), operand), Op("Gemm", AnyValue(), operand)}),
      .replace =
          [b, transposed](const Match& match, GraphPatch& patch) {
            const int rank = match.info(b).rank();
            if (rank < 2 || !match.root().As<MatMulOperator>() ||
                PermutationOf(match.graph(), match.node(transposed)) != SwappingLastTwo(rank)) {
              return kNoValue;
            }
            MatMulNode matmul(match.root());
            matmul.node.inputs[MatMulOperator::kB] = match[b];
            matmul.options.transpose_b = !matmul.options.transpose_b;
            return matmul.AddTo(patch);
          },
  };
}

// GPT-2 flattens the input of each Gemm, and restores the axes afterwards. Dropping both Reshape
// nodes lets the nodes that follow be fused.
Rewrite DropFlattening() {
  const Capture x("x");
  const Capture flat("flat");
  const Capture result("result");
  const Pattern gemm = Op("Gemm", Op("Reshape", x).As(flat).Shared());
  return {
      .name = "drop-flattening-around-matmul",
      .pattern = Op("Reshape", gemm.As(result)),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            Shape shape = match.info(x).shape;
            if (shape.empty() || match.info(flat).rank() != 2 || match.info(result).rank() != 2 ||
                !match.node(result)->As<MatMulOperator>() ||
                !SurelyEqual(shape.back(), match.info(flat).dim(1))) {
              return kNoValue;
            }
            shape.back() = match.info(result).dim(1);
            MatMulNode matmul(*match.node(result));
            const ValueInfo& bias = graph.info(matmul.node.inputs[MatMulOperator::kBias]);
            const bool bias_is_row =
                !matmul.has(MatMulOperator::kBias) || (bias.is_static() && bias.rank() <= 1);
            if (matmul.options.transpose_a || matmul.has(MatMulOperator::kResidual) ||
                !bias_is_row || !SurelySame(shape, graph.info(match.root().outputs[0]).shape)) {
              return kNoValue;
            }
            matmul.node.inputs[MatMulOperator::kA] = match[x];
            matmul.options.is_gemm = false;
            return matmul.AddTo(patch);
          },
  };
}

// Multiplies each column of the matmul by an element of `scale`, a constant vector or scalar.
bool ScaleColumns(const GraphEditor& graph, MatMulNode& matmul, const Tensor& scale,
                  GraphPatch& patch) {
  ValueId& weights = matmul.node.inputs[MatMulOperator::kB];
  ValueId& bias = matmul.node.inputs[MatMulOperator::kBias];
  if (!AllFinite(scale.values<float>()) || matmul.has(MatMulOperator::kResidual) ||
      (matmul.has(MatMulOperator::kBias) && !graph.constant(bias)))
    return false;
  if (scale.size() == 1) {
    matmul.options.alpha *= *scale.data<float>();
    if (!std::isnormal(matmul.options.alpha)) return false;
  } else {
    // Scaling shared weights would keep a second copy of them in memory.
    if (!graph.constant(weights) || graph.info(weights).rank() != 2 || graph.UseCount(weights) != 1)
      return false;
    const Shape shape = matmul.options.transpose_b ? Shape{scale.size(), 1} : Shape{scale.size()};
    weights = patch.AddOnnx("Mul", {weights, patch.Constant(scale.View(shape))});
    // A scaled weight may overflow where the scaled result would not.
    if (!IsFiniteConstant(graph.info(weights))) return false;
  }
  if (matmul.has(MatMulOperator::kBias)) bias = patch.AddOnnx("Mul", {bias, patch.Constant(scale)});
  return true;
}

Rewrite FoldScale() {
  const Capture result("result");
  const Capture factor("factor");
  return {
      .name = "fold-scale-into-matmul",
      .pattern = AnyOf({Op("Mul", Linear(result), Constant(factor)),
                        Op("Div", Linear(result), Constant(factor))}),
      .replace =
          [result, factor](const Match& match, GraphPatch& patch) {
            Tensor scale = *match.constant(factor);
            if (const std::optional<Scaling> scaling = ScalingOf(match.graph(), &match.root())) {
              scale = Tensor::Scalar(scaling->factor).value_or(Tensor());
            } else if (IsOp(match.root(), "Mul") && scale.rank() > 0 &&
                       match.info(result).rank() > 0 && scale.size() == scale.dim(-1) &&
                       scale.size() == match.info(result).dim(-1)) {
              scale = scale.View(Shape{scale.size()});
            } else {
              return kNoValue;
            }
            MatMulNode matmul(*match.node(result));
            return scale && ScaleColumns(match.graph(), matmul, scale, patch) ? matmul.AddTo(patch)
                                                                              : kNoValue;
          },
  };
}

Rewrite FoldBatchNorm() {
  const Capture result("result");
  return {
      .name = "fold-batch-norm-into-matmul",
      .pattern = Op("BatchNormalization", Linear(result)),
      .replace =
          [result](const Match& match, GraphPatch& patch) {
            if (match.info(result).rank() != 2) return kNoValue;
            const std::optional<Affine> affine =
                AffineOfBatchNorm(match.graph(), match.root(), match.info(result).dim(1));
            if (!affine) return kNoValue;
            const absl::StatusOr<Tensor> scale = Tensor::Vector<float>(affine->scale);
            MatMulNode matmul(*match.node(result));
            if (!scale.ok() || matmul.options.beta != 1 ||
                !ScaleColumns(match.graph(), matmul, *scale, patch)) {
              return kNoValue;
            }
            const ValueId shift = patch.Constant(Tensor::Vector<float>(affine->shift));
            ValueId& bias = matmul.node.inputs[MatMulOperator::kBias];
            bias = matmul.has(MatMulOperator::kBias) ? patch.AddOnnx("Add", {bias, shift}) : shift;
            matmul.options.activation = match.root().As<BatchNormalization>()->options().activation;
            return matmul.AddTo(patch);
          },
  };
}

}  // namespace

void FuseMatMuls(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators,
                {FoldTranspose(), DropFlattening(), FuseResidual(TakesResidual), FoldScale(),
                 FoldBatchNorm(), FuseActivation(HasEpilogue)});
}

}  // namespace onnxd
