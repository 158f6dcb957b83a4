#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "engine/ops/conv/convolution.h"

namespace onnxd {

// A 1x1 convolution of activation(concatenation(parts) * scale + shift), as one node. Its inputs
// are the channels-last parts, then the convolution's residual, and then a gate: a scale of shape
// [N, 1, 1, C], as squeeze-and-excite computes it. The last two are optional.
class PrologueConvolution final : public Operator {
 public:
  struct Prologue {
    // The channels of each part.
    Shape parts;
    // Both empty, or one value for each channel. They are empty if there is a gate.
    std::vector<float> scale;
    std::vector<float> shift;
    simd::Activation activation;
  };

  // Packs the weights. The bias may be null.
  static OperatorOr Make(Prologue prologue, const Convolution::Options& options,
                         const Tensor& weights, const Tensor& bias);

  explicit PrologueConvolution(Prologue prologue) : prologue_(std::move(prologue)) {}

  // The activation that follows the convolution.
  const simd::Activation& activation() const { return activation_; }

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  int residual_input() const { return static_cast<int>(prologue_.parts.size()); }
  int gate_input() const { return residual_input() + 1; }

  Prologue prologue_;
  int64_t in_channels_ = 0;
  int64_t out_channels_ = 0;
  std::shared_ptr<const simd::Filter> filter_;
  Tensor bias_;
  simd::Activation activation_;
};

}  // namespace onnxd
