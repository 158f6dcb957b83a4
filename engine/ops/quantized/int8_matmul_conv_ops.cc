// Matrix products and convolutions of 8-bit operands.
#include "engine/graph/operator_registry.h"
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

OperatorOr MakeQGemm(NodeReader& node) {
  MatMulForm form = {kA, kAScale, kAZero, kB, kBScale, kBZero, kBias, kYScale, kYZero};
  form.alpha = node.Float("alpha", 1);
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
  add("DynamicQuantizeMatMul", 0, 3, 5, MatMulOf({kA, kB, kBScale, kBZero, kBias}));
  add("MatMulIntegerToFloat", 2, 4, 7, MatMulOf({kA, kB, kAScale, kBScale, kAZero, kBZero, kBias}));
}

}  // namespace onnxd
