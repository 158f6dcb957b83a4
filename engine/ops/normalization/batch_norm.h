#pragma once

#include <cstdint>

#include "engine/kernels/elementwise/activation.h"
#include "engine/ops/common/epilogue.h"
#include "engine/ops/image/layout.h"

namespace onnxd {

// BatchNormalization in inference mode, which uses the stored statistics.
class BatchNormalization final : public ImageOperator, public EpilogueOperator {
 public:
  struct Options {
    float epsilon = 0;
    // Before opset 9, each element of an image could have statistics of its own.
    bool per_channel = true;
    Layout layout = Layout::kChannelsFirst;
    simd::Activation activation;
  };

  explicit BatchNormalization(Options options) : options_(options) {}

  const Options& options() const { return options_; }

  // Folds the node's inputs 1 to 4 into the equivalent x * scale + shift.
  void ToScaleAndShift(std::span<const Tensor* const, 4> statistics, float* scale,
                       float* shift) const;

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int) const override {
    return BatchAxisOfImages(ctx);
  }
  OperatorPtr InChannelsLast(const NodeInfo& node) const override;

  bool HasActivation() const override { return !options_.activation.is_none(); }
  bool FuseActivation(const simd::Activation& activation, Node& node) const override;

 private:
  int64_t Channels(const ValueInfo& x) const;

  Options options_;
};

}  // namespace onnxd
