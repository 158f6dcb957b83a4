// Experimental operators that ONNX dropped or redefined by opset 10: Affine, Scale, ImageScaler,
// ScaledTanh, ParametricSoftplus, and the first ThresholdedRelu and MeanVarianceNormalization.
// Models converted from Core ML, Caffe and CNTK still hold them, and ONNX Runtime still runs them.
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/input_shapes.h"

namespace onnxd {
namespace {

OperatorOr MakeAffine(NodeReader& node) {
  FunctionBody body("(X) => (Y)");
  body.Float("alpha", node.Float("alpha", 1));
  body.Float("beta", node.Float("beta", 0));
  body.Add("scaled = Mul(X, alpha) Y = Add(scaled, beta)");
  return std::move(body).Finish();
}

OperatorOr MakeScale(NodeReader& node) {
  FunctionBody body("(X) => (Y)");
  body.Float("scale", node.Float("scale", 1));
  body.Add("Y = Mul(X, scale)");
  return std::move(body).Finish();
}

// scale * X, plus a bias for each channel.
OperatorOr MakeImageScaler(NodeReader& node) {
  const std::vector<float> bias = node.Floats("bias");
  if (bias.empty()) return MakeScale(node);
  FunctionBody body("(X) => (Y)");
  body.Float("scale", node.Float("scale", 1));
  body.Constant("bias", Tensor::Of<float>(Shape{std::ssize(bias), 1, 1}, bias));
  const ValueInfo& x = node.input(0);
  if (x.has_rank) {
    RETURN_IF_ERROR(CheckShape("with this bias, the input", x.shape,
                               Shape{kUnknown, std::ssize(bias), kUnknown, kUnknown}));
  }
  // Where the number of channels is dynamic, the Reshape checks it: Add would broadcast a single
  // channel.
  body.Ints("image_shape", {0, std::ssize(bias), 0, 0});
  body.Add("image = %s",
           x.has_rank && IsKnown(x.dim(1)) ? "Identity(X)" : "Reshape(X, image_shape)");
  body.Add("scaled = Mul(image, scale) Y = Add(scaled, bias)");
  return std::move(body).Finish();
}

// alpha * function(beta * X).
OperatorOr MakeScaled(NodeReader& node, std::string_view function) {
  FunctionBody body("(X) => (Y)");
  body.Float("alpha", node.Float("alpha"));
  body.Float("beta", node.Float("beta"));
  body.Add("scaled = Mul(X, beta) activated = %s(scaled) Y = Mul(activated, alpha)", function);
  return std::move(body).Finish();
}

OperatorOr MakeRetiredThresholdedRelu(NodeReader& node) {
  FunctionBody body("(X) => (Y)");
  body.Add("Y = ThresholdedRelu <%s> (X)", ForwardAttributes(node, "float", {"alpha"}));
  return std::move(body).Finish();
}

// The axes are ONNX Runtime's, and include the batch. It also takes opset 9's `axes` here.
OperatorOr MakeMeanVarianceNormalization(NodeReader& node) {
  FunctionBody body("(X) => (Y)");
  const bool across_channels = node.Bool("across_channels", false);
  const std::string axes = node.Has("axes")  ? "= @axes"
                           : across_channels ? "= [0, 1, 2, 3]"
                                             : "= [0, 2, 3]";
  node.Ints("axes");
  if (node.Bool("normalize_variance", true)) {
    body.Add("Y = MeanVarianceNormalization <axes: ints %s> (X)", axes);
  } else {
    body.Add("axes = Constant <value_ints: ints %s> () mean = ReduceMean(X, axes) Y = Sub(X, mean)",
             axes);
  }
  return std::move(body).Finish();
}

}  // namespace

void RegisterRetiredOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, OperatorOr (*make)(NodeReader&),
                          std::string_view note = "Retired from ONNX.",
                          DTypeSet types = {DType::kFloat32}) {
    ops.Add({.name = name, .versions = {1}, .types = types, .make = make, .note = note});
  };
  add("Affine", MakeAffine);
  add("Scale", MakeScale);
  add("ImageScaler", MakeImageScaler);
  add("ScaledTanh", [](NodeReader& node) { return MakeScaled(node, "Tanh"); });
  add("ParametricSoftplus", [](NodeReader& node) { return MakeScaled(node, "Softplus"); });
  constexpr DTypeSet kFloats = {DType::kFloat32, DType::kFloat64};
  add("ThresholdedRelu", MakeRetiredThresholdedRelu, "", kFloats);
  add("MeanVarianceNormalization", MakeMeanVarianceNormalization,
      "Before opset 9, as ONNX Runtime defines it.", kFloats);
}

}  // namespace onnxd
