// Epilogue fusion for Convolution. Only the channels-last kernels have an epilogue.
#include "engine/ops/conv/convolution.h"

namespace onnxd {

bool Convolution::FuseActivation(const simd::Activation& activation, Node& node) const {
  if (options_.layout != Layout::kChannelsLast) return false;
  Options options = options_;
  options.activation = activation;
  node.op = std::make_shared<Convolution>(std::move(options));
  return true;
}

// The depthwise and transposed kernels take no residual.
bool Convolution::FuseResidual(const Graph& graph, ValueId residual, Node& node) const {
  const ValueInfo& weights = graph.values[node.inputs[kWeights]];
  return options_.layout == Layout::kChannelsLast && !options_.transposed && weights.is_static() &&
         !IsDepthwise(weights.shape) && HasOutputShape(graph, node, residual) &&
         AddInput(node, kResidual, residual);
}

}  // namespace onnxd
