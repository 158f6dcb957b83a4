// Conv, ConvTranspose, and the FusedConv that ONNX Runtime's optimizer writes.
#include "engine/graph/operator_registry.h"
#include "engine/ops/conv/convolution.h"
#include "engine/ops/conv/float64_convolution.h"

namespace onnxd {
namespace {

template <bool kTransposed>
OperatorOr MakeConv(NodeReader& node) {
  Convolution::Options options = Convolution::Options::Read(node);
  options.transposed = kTransposed;
  if (node.input(0).dtype == DType::kFloat64) {
    return std::make_shared<Float64Convolution>(std::move(options));
  }
  return std::make_shared<Convolution>(std::move(options));
}

OperatorOr MakeFusedConv(NodeReader& node) {
  using enum simd::ActivationKind;
  Convolution::Options options = Convolution::Options::Read(node);
  const auto kind = node.Choice<simd::ActivationKind>("activation", {{"", kNone},
                                                                     {"Relu", kRelu},
                                                                     {"Tanh", kTanh},
                                                                     {"Sigmoid", kSigmoid},
                                                                     {"LeakyRelu", kLeakyRelu},
                                                                     {"Clip", kClip},
                                                                     {"HardSigmoid", kHardSigmoid},
                                                                     {"HardSwish", kHardSwish}});
  std::vector<float> parameters = node.Floats("activation_params");
  if (kind == kHardSwish) {
    // HardSwish's alpha and beta are fixed, and ONNX Runtime ignores any that are given.
    options.activation = simd::Activation::HardSwish();
    return std::make_shared<Convolution>(std::move(options));
  }
  const size_t needed = kind == kLeakyRelu ? 1 : kind == kClip || kind == kHardSigmoid ? 2 : 0;
  if (parameters.size() != needed) {
    return Invalid("activation_params needs %d values, but has %d", needed, parameters.size());
  }
  parameters.resize(2);
  options.activation = {kind, parameters[0], parameters[1]};
  return std::make_shared<Convolution>(std::move(options));
}

}  // namespace

void RegisterConvOps(OperatorRegistry& ops) {
  constexpr DTypeSet kTypes = {DType::kFloat32, DType::kFloat64};
  ops.Add({.name = "Conv", .versions = {1, 11, 22}, .types = kTypes, .make = MakeConv<false>});
  ops.Add(
      {.name = "ConvTranspose", .versions = {1, 11, 22}, .types = kTypes, .make = MakeConv<true>});
  ops.Add({.name = "FusedConv",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kFloat32},
           .min_inputs = 2,
           .max_inputs = 4,
           .make = MakeFusedConv});
}

}  // namespace onnxd
