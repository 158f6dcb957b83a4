// Matmuls and convolutions of int8 and uint8 operands.
#include "engine/ops/common/function_operator.h"
#include "engine/ops/quantized/int8_convolution.h"
#include "engine/ops/quantized/int8_matmul.h"

namespace onnxd {
namespace {

using enum Role;
using Factory = std::function<OperatorOr(NodeReader&)>;

Factory MatMulOf(const MatMulForm& form) {
  return [form](NodeReader&) { return std::make_shared<Int8MatMul>(form); };
}

Factory ConvolutionOf(const MatMulForm& form) {
  return [form](NodeReader& node) {
    Convolution::Options options = Convolution::Options::Read(node);
    if (node.Bool("channels_last", false)) options.layout = Layout::kChannelsLast;
    return std::make_shared<Int8Convolution>(form, std::move(options));
  };
}

// True if the input is absent, or is known at load to be a single value.
bool IsPerTensor(const NodeInfo& node, int input) {
  return !node.has_input(input) || node.input(input).size() == 1;
}

// Like IsPerTensor, but also true if the input is known to vary along its last axis only.
bool IsPerTensorOrColumn(const NodeInfo& node, int input) {
  if (IsPerTensor(node, input)) return true;
  const ValueInfo& info = node.input(input);
  return info.is_static() && info.size() == info.dim(-1);
}

// ONNX Runtime fuses MatMulIntegerToFloat and DynamicQuantizeMatMul from
//   Cast(MatMulInteger(A, B)) * (a_scale * b_scale) + bias
// and keeps the scales in the order in which it found them. So each scale broadcasts against the
// result, and a vector scales the columns whichever input it is. If the kernel cannot take the
// scales directly, the node runs as that unfused graph.
OperatorOr ScaleSums(NodeReader& node, FunctionBody body, std::string_view operands, int bias) {
  body.Add(R"(sums = MatMulInteger(%s)
              real = Cast <to = 1> (sums)
              scale = Mul(a_scale, b_scale)
              scaled = Mul(real, scale))",
           operands);
  body.Add("Y = %s", node.has_input(bias) ? "Add(scaled, bias)" : "Identity(scaled)");
  return std::move(body).Finish();
}

OperatorOr MakeMatMulIntegerToFloat(NodeReader& node) {
  const MatMulForm form = {kA, kB, kAScale, kBScale, kAZero, kBZero, kBias};
  if (IsPerTensor(node, form[kAScale]) && IsPerTensor(node, form[kAZero]) &&
      IsPerTensorOrColumn(node, form[kBScale])) {
    return std::make_shared<Int8MatMul>(form);
  }
  FunctionBody body("(A, B, a_scale, b_scale, a_zero_point, b_zero_point, bias) => (Y)");
  if (!node.has_input(form[kAZero]) || node.input(form[kAZero]).rank() > 1) {
    return ScaleSums(node, std::move(body), "A, B, a_zero_point, b_zero_point", form[kBias]);
  }
  // This operator's schema gives a vector of zero points to the columns of A, and MatMulInteger's
  // gives it to the rows. Only a single value is unambiguous.
  if (const ValueInfo& zero = node.input(form[kAZero]); SurelyDiffer(zero.size(), 1)) {
    return Unsupported("a_zero_point must be one value or have shape [rows,1], but has shape %s",
                       ShapeString(zero.shape));
  }
  body.Ints("scalar", {});
  body.Add("a_zero = Reshape(a_zero_point, scalar)");
  return ScaleSums(node, std::move(body), "A, B, a_zero, b_zero_point", form[kBias]);
}

OperatorOr MakeDynamicQuantizeMatMul(NodeReader& node) {
  const MatMulForm form = {kA, kB, kBScale, kBZero, kBias};
  if (IsPerTensorOrColumn(node, form[kBScale])) return std::make_shared<Int8MatMul>(form);
  FunctionBody body("(A, B, b_scale, b_zero_point, bias) => (Y)");
  body.Add("quantized, a_scale, a_zero_point = DynamicQuantizeLinear(A)");
  return ScaleSums(node, std::move(body), "quantized, B, a_zero_point, b_zero_point", form[kBias]);
}

// The kernel's bias is one row. A C that differs from row to row is added to the int32 sums by a
// node of its own.
OperatorOr MakeQGemmWithMatrixC(NodeReader& node, const MatMulForm& form) {
  FunctionBody body(
      "(A, a_scale, a_zero_point, B, b_scale, b_zero_point, C, y_scale, y_zero_point) => (Y)");
  body.Float("alpha", form.alpha);
  body.Ints("scalar", {});
  body.Add("%s", TransposeNode("a", "A", node.Bool("transA", false) ? Shape{1, 0} : Shape{0, 1}));
  body.Add("%s", TransposeNode("b", "B", node.Bool("transB", false) ? Shape{1, 0} : Shape{0, 1}));
  body.Add(R"(sums = MatMulInteger(a, b, a_zero_point, b_zero_point)
              biased = Add(sums, C)
              real = Cast <to = 1> (biased)
              a_step = Reshape(a_scale, scalar)
              a_factor = Mul(a_step, alpha)
              scale = Mul(a_factor, b_scale)
              scaled = Mul(real, scale))");
  if (node.has_input(form[kYScale])) {
    body.Add("y_step = Reshape(y_scale, scalar) Y = QuantizeLinear(scaled, y_step, y_zero_point)");
  } else {
    body.Add("Y = Identity(scaled)");
  }
  return std::move(body).Finish();
}

OperatorOr MakeQGemm(NodeReader& node) {
  MatMulForm form = {kA, kAScale, kAZero, kB, kBScale, kBZero, kBias, kYScale, kYZero};
  form.alpha = node.Float("alpha", 1);
  if (node.has_input(form[kBias]) && node.input(form[kBias]).rank() == 2 &&
      node.input(form[kBias]).dim(0) != 1) {
    return MakeQGemmWithMatrixC(node, form);
  }
  return std::make_shared<Int8MatMul>(form, node.Bool("transA", false), node.Bool("transB", false));
}

}  // namespace

void RegisterInt8MatmulConvOps(OperatorRegistry& ops) {
  const MatMulForm integer = {kA, kB, kAZero, kBZero};
  const MatMulForm linear = {kA, kAScale, kAZero, kB, kBScale, kBZero, kYScale, kYZero, kBias};
  ops.Add({.name = "MatMulInteger", .versions = {10}, .make = MatMulOf(integer)});
  ops.Add({.name = "ConvInteger", .versions = {10}, .make = ConvolutionOf(integer)});
  ops.Add({.name = "QLinearConv", .versions = {10}, .make = ConvolutionOf(linear)});
  ops.Add({.name = "QLinearMatMul",
           .versions = {10, 21},
           .types = {DType::kFloat32},
           .typed_input = 1,
           .make = MatMulOf(linear),
           .note = "The operands are int8 or uint8, and the output has one scale."});

  // `typed_input` is a float, so that float16 models run through float32.
  const auto add = [&](std::string_view name, int typed_input, int min_inputs, int max_inputs,
                       Factory make) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = {DType::kFloat32},
             .typed_input = typed_input,
             .min_inputs = min_inputs,
             .max_inputs = max_inputs,
             .make = std::move(make)});
  };
  add("QLinearConv", 1, 8, 9, ConvolutionOf(linear));
  add("QGemm", 1, 6, 9, MakeQGemm);
  add("DynamicQuantizeMatMul", 0, 3, 5, MakeDynamicQuantizeMatMul);
  add("MatMulIntegerToFloat", 2, 4, 7, MakeMatMulIntegerToFloat);
}

}  // namespace onnxd
