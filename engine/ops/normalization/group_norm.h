#pragma once

#include <cstdint>

#include "engine/ops/common/epilogue.h"

namespace onnxd {

// GroupNormalization or InstanceNormalization of a channels-last float32 image. Its scale and bias
// have one value for each channel.
class ChannelsLastGroupNorm final : public Operator, public EpilogueOperator {
 public:
  ChannelsLastGroupNorm(int64_t groups, float epsilon) : groups_(groups), epsilon_(epsilon) {}

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;

  bool HasActivation() const override { return !activation_.is_none(); }
  bool FuseActivation(const simd::Activation& activation, Node& node) const override;

 private:
  int64_t groups_;
  float epsilon_;
  simd::Activation activation_;
};

}  // namespace onnxd
