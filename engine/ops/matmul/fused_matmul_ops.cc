// com.microsoft's variants of MatMul and Gemm: FusedMatMul, TransposeMatMul, FusedGemm and
// MatMulInteger16.
#include <algorithm>
#include <array>

#include "engine/base/text.h"
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/matmul/matmul.h"

namespace onnxd {
namespace {

using enum DType;

// A node that makes `to` from `from`, with the first axis moved behind the batch axes if `moves`:
// [M, batch..., K] becomes [batch..., M, K].
std::string BatchTranspose(std::string_view to, std::string_view from, const ValueInfo& info,
                           bool moves) {
  if (!moves) return absl::StrFormat("%s = Identity(%s)", to, from);
  // Einsum works without knowing the rank, and rejects a rank that is too low.
  if (info.rank() < 2) {
    return absl::StrFormat(R"(%s = Einsum <equation = "i...j->...ij"> (%s))", to, from);
  }
  Shape permutation = AllAxes(info.rank());
  std::rotate(permutation.begin(), permutation.begin() + 1, permutation.end() - 1);
  return TransposeNode(to, from, permutation);
}

OperatorOr MakeTransposeMatMul(NodeReader& node) {
  return std::make_shared<MatMulOperator>(
      MatMulOperator::Options{.transpose_a = node.Bool("transA", false),
                              .transpose_b = node.Bool("transB", false),
                              .alpha = node.Float("alpha", 1)});
}

OperatorOr MakeFusedMatMul(NodeReader& node) {
  const bool moves_a = node.Bool("transBatchA", false);
  const bool moves_b = node.Bool("transBatchB", false);
  if (!moves_a && !moves_b) return MakeTransposeMatMul(node);
  FunctionBody body("(A, B) => (Y)");
  body.Add("%s", BatchTranspose("a", "A", node.input(0), moves_a));
  body.Add("%s", BatchTranspose("b", "B", node.input(1), moves_b));
  body.Add("Y = com.microsoft.FusedMatMul <%s, %s> (a, b)",
           ForwardAttributes(node, "int", {"transA", "transB"}),
           ForwardAttributes(node, "float", {"alpha"}));
  return std::move(body).Finish();
}

// An operator that FusedGemm can apply. Its attribute NAME is FusedGemm's activation_NAME.
struct GemmActivation {
  std::string_view op_type;
  std::array<std::string_view, 2> attributes;
};
constexpr auto kGemmActivations = std::to_array<GemmActivation>({
    {""},
    {"Relu"},
    {"Sigmoid"},
    {"Tanh"},
    {"Softplus"},
    {"Softsign"},
    {"Elu", {"alpha"}},
    {"Celu", {"alpha"}},
    {"LeakyRelu", {"alpha"}},
    {"ThresholdedRelu", {"alpha"}},
    {"Selu", {"alpha", "gamma"}},
    {"HardSigmoid", {"alpha", "beta"}},
    {"ScaledTanh", {"alpha", "beta"}},
    {"ParametricSoftplus", {"alpha", "beta"}},
});

// The rewrites fuse the activation again if the GEMM's epilogue supports it.
OperatorOr MakeFusedGemm(NodeReader& node) {
  const std::string name = node.String("activation", "");
  for (const char* parameter : {"activation_alpha", "activation_beta", "activation_gamma"}) {
    node.Float(parameter, 0);
  }
  const auto* activation = std::ranges::find(kGemmActivations, name, &GemmActivation::op_type);
  if (activation == kGemmActivations.end()) {
    return Unsupported("activation %s is not one that FusedGemm can apply", Quoted(name));
  }
  std::string attributes;
  for (const std::string_view attribute : activation->attributes) {
    if (attribute.empty()) break;
    absl::StrAppendFormat(&attributes, "%s%s: float = @activation_%s",
                          attributes.empty() ? "" : ", ", attribute, attribute);
  }
  FunctionBody body("(A, B, C) => (Y)");
  node.Ignore("broadcast");  // Before opset 7; C's shape already implies it.
  body.Add("sums = Gemm <%s, %s> (A, B, C)", ForwardAttributes(node, "int", {"transA", "transB"}),
           ForwardAttributes(node, "float", {"alpha", "beta"}));
  body.Add("Y = %s %s (sums)", name.empty() ? "Identity" : activation->op_type,
           attributes.empty() ? "" : absl::StrFormat("<%s>", attributes));
  return std::move(body).Finish();
}

OperatorOr MakeMatMulInteger16(NodeReader& node) {
  RETURN_IF_ERROR(CheckInputType(node, 1, "B", {kInt16, kUint16}));
  const bool is_unsigned = node.input(0).dtype == kUint16 && node.input(1).dtype == kUint16;
  FunctionBody body("(A, B) => (Y)");
  const int type = static_cast<int>(is_unsigned ? kUint32 : kInt32);
  body.Add("a = Cast <to = %d> (A) b = Cast <to = %d> (B) Y = MatMul(a, b)", type, type);
  return std::move(body).Finish();
}

}  // namespace

void RegisterFusedMatmulOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, DTypeSet types, int max_inputs,
                          OperatorOr (*make)(NodeReader&)) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = types,
             .min_inputs = 2,
             .max_inputs = max_inputs,
             .make = make});
  };
  add("FusedMatMul", FloatTypes::kSet, 2, MakeFusedMatMul);
  add("TransposeMatMul", FloatTypes::kSet, 2, MakeTransposeMatMul);
  add("FusedGemm", {kFloat32}, 3, MakeFusedGemm);
  add("MatMulInteger16", {kInt16, kUint16}, 2, MakeMatMulInteger16);
}

}  // namespace onnxd
