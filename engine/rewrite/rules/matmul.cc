#include <algorithm>
#include <cmath>

#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/matmul/matmul.h"
#include "engine/ops/normalization/batch_norm.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

using enum MatMulOperator::Input;

// A product's node, opened up to be changed.
struct Product {
  explicit Product(const Node& original)
      : node(original), options(original.As<MatMulOperator>()->options()) {
    node.inputs.resize(kResidual + 1, kNoValue);
  }

  bool has(MatMulOperator::Input input) const { return node.inputs[input] != kNoValue; }

  ValueId AddTo(GraphPatch& patch) {
    node.op = std::make_shared<MatMulOperator>(options);
    return patch.AddNode(std::move(node))[0];
  }

  Node node;
  MatMulOperator::Options options;
};

// A float32 product that has no activation yet, and that only the rest of the pattern reads.
Pattern Linear(const Capture& product) {
  return Op("").As(product).If([](const GraphEditor& graph, ValueId value) {
    const auto* op = graph.Producer(value)->As<MatMulOperator>();
    return op != nullptr && op->options().activation.is_none() && graph.UseCount(value) == 1 &&
           graph.info(value).dtype == DType::kFloat32 && graph.info(value).has_rank;
  });
}

// Packing reads B in either order at the same cost.
Rewrite FoldTranspose() {
  const Capture b("b");
  const Capture transposed("transposed");
  const Pattern operand = Op("Transpose", b).As(transposed);
  return {
      .name = "fold-transpose-into-product",
      .pattern = AnyOf({Op("MatMul", AnyValue(), operand), Op("Gemm", AnyValue(), operand)}),
      .replace =
          [b, transposed](const Match& match, GraphPatch& patch) {
            const int rank = match.info(b).rank();
            if (rank < 2 || !match.root().As<MatMulOperator>() ||
                PermutationOf(match.graph(), match.node(transposed)) != SwappingLastTwo(rank)) {
              return kNoValue;
            }
            Product product(match.root());
            product.node.inputs[kB] = match[b];
            product.options.transpose_b = !product.options.transpose_b;
            return product.AddTo(patch);
          },
  };
}

// GPT-2 flattens the input of each Gemm, and restores the axes afterwards. Without that, what
// follows can be fused.
Rewrite DropFlattening() {
  const Capture x("x");
  const Capture flat("flat");
  const Capture result("result");
  const Pattern gemm = Op("Gemm", Op("Reshape", x).As(flat).Shared());
  return {
      .name = "drop-flattening-around-product",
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
            Product product(*match.node(result));
            const ValueInfo& bias = graph.info(product.node.inputs[kBias]);
            const bool bias_is_row = !product.has(kBias) || (bias.is_static() && bias.rank() <= 1);
            if (product.options.transpose_a || product.has(kResidual) || !bias_is_row ||
                !SurelySame(shape, graph.info(match.root().outputs[0]).shape)) {
              return kNoValue;
            }
            product.node.inputs[kA] = match[x];
            product.options.is_gemm = false;
            return product.AddTo(patch);
          },
  };
}

Rewrite FuseSum() {
  const Capture result("result");
  const Capture term("term");
  return {
      .name = "fuse-product-sum",
      .pattern = Op("Add", Linear(result), term),
      .replace =
          [result, term](const Match& match, GraphPatch& patch) {
            Product product(*match.node(result));
            if (product.has(kBias) && product.has(kResidual)) return kNoValue;
            if (product.has(kBias) || (!match.constant(term) && !product.has(kResidual))) {
              product.node.inputs[kResidual] = match[term];
            } else {
              product.node.inputs[kBias] = match[term];
              product.options.beta = 1;
              product.options.is_gemm = false;
            }
            return product.AddTo(patch);
          },
  };
}

// Multiplies each column of the product by an element of `scale`, a constant vector or scalar.
bool ScaleColumns(const GraphEditor& graph, Product& product, const Tensor& scale,
                  GraphPatch& patch) {
  ValueId& weights = product.node.inputs[kB];
  ValueId& bias = product.node.inputs[kBias];
  if (!AllFinite(scale.values<float>()) || product.has(kResidual) ||
      (product.has(kBias) && !graph.constant(bias)))
    return false;
  if (scale.size() == 1) {
    product.options.alpha *= *scale.data<float>();
    if (!std::isnormal(product.options.alpha)) return false;
  } else {
    // Weights that others read too would be doubled.
    if (!graph.constant(weights) || graph.info(weights).rank() != 2 || graph.UseCount(weights) != 1)
      return false;
    const Shape shape = product.options.transpose_b ? Shape{scale.size(), 1} : Shape{scale.size()};
    weights = patch.AddOnnx("Mul", {weights, patch.Constant(scale.View(shape))});
  }
  if (product.has(kBias)) bias = patch.AddOnnx("Mul", {bias, patch.Constant(scale)});
  return true;
}

Rewrite FoldScale() {
  const Capture result("result");
  const Capture factor("factor");
  return {
      .name = "fold-scale-into-product",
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
            Product product(*match.node(result));
            return scale && ScaleColumns(match.graph(), product, scale, patch)
                       ? product.AddTo(patch)
                       : kNoValue;
          },
  };
}

Rewrite FoldBatchNorm() {
  const Capture result("result");
  return {
      .name = "fold-batch-norm-into-product",
      .pattern = Op("BatchNormalization", Linear(result)),
      .replace =
          [result](const Match& match, GraphPatch& patch) {
            if (match.info(result).rank() != 2) return kNoValue;
            const std::optional<Affine> affine =
                AffineOfBatchNorm(match.graph(), match.root(), match.info(result).dim(1));
            if (!affine) return kNoValue;
            const absl::StatusOr<Tensor> scale = Tensor::Vector<float>(affine->scale);
            Product product(*match.node(result));
            if (!scale.ok() || product.options.beta != 1 ||
                !ScaleColumns(match.graph(), product, *scale, patch)) {
              return kNoValue;
            }
            const ValueId shift = patch.Constant(Tensor::Vector<float>(affine->shift));
            ValueId& bias = product.node.inputs[kBias];
            bias = product.has(kBias) ? patch.AddOnnx("Add", {bias, shift}) : shift;
            product.options.activation =
                match.root().As<BatchNormalization>()->options().activation;
            return product.AddTo(patch);
          },
  };
}

Rewrite FuseActivation(const Graph& graph) {
  const Capture result("result");
  return {
      .name = "fuse-product-activation",
      .pattern = Op("", Linear(result)),
      .replace =
          [&graph, result](const Match& match, GraphPatch& patch) {
            const std::optional<simd::Activation> activation = ActivationOf(match.root(), graph);
            if (!activation) return kNoValue;
            Product product(*match.node(result));
            product.options.activation = *activation;
            return product.AddTo(patch);
          },
  };
}

}  // namespace

void FuseMatMuls(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators,
                {FoldTranspose(), DropFlattening(), FuseSum(), FoldScale(), FoldBatchNorm(),
                 FuseActivation(graph)});
}

}  // namespace onnxd
