#pragma once

#include <optional>
#include <utility>

#include "engine/kernels/conv/separable.h"
#include "engine/ops/conv/convolution.h"

namespace onnxd {

// A depthwise convolution with a 1x1 convolution before it, after it, or both, as one node. Its
// inputs are a channels-last image and, optionally, the residual of the last 1x1.
class SeparableConvolution final : public Operator {
 public:
  struct Part {
    Convolution::Options options;
    Tensor weights;
    // May be null.
    Tensor bias;
  };

  // Packs the weights.
  static OperatorOr Make(const std::optional<Part>& expand, const Part& depthwise,
                         const std::optional<Part>& project);

  explicit SeparableConvolution(const Part& depthwise)
      : depthwise_(depthwise.options), weights_shape_(depthwise.weights.shape()) {}

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  absl::StatusOr<simd::SeparableConv::Stage> StageOf(const Part& part);

  Convolution depthwise_;
  Shape weights_shape_;
  simd::SeparableConv kernel_;
  std::vector<Tensor> biases_;
};

}  // namespace onnxd
