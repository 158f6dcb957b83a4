#pragma once

#include <utility>

#include "engine/ops/conv/convolution.h"

namespace onnxd {

// Conv and ConvTranspose in float64, as plain loops in NCHW layout. No rewrite applies to it.
class Float64Convolution final : public Operator {
 public:
  explicit Float64Convolution(Convolution::Options options) : geometry_(std::move(options)) {}

  absl::Status Infer(InferContext& ctx) const override { return geometry_.InferShapes(ctx); }
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override {
    return geometry_.BatchAxis(ctx, output);
  }
  double Flops(const NodeInfo& node) const override { return geometry_.Flops(node); }

 private:
  // The float32 operator, used only for its shape arithmetic.
  Convolution geometry_;
};

}  // namespace onnxd
