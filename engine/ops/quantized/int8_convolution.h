#pragma once

#include <memory>
#include <vector>

#include "engine/ops/conv/convolution.h"
#include "engine/ops/quantized/int8_operator.h"

namespace onnxd {

// Implements every convolution of an int8 or uint8 image, A, with int8 or uint8 weights, B.
class Int8Convolution final : public ImageOperator, public Int8Operator {
 public:
  // Of `geometry`, only the window, the groups, the layout and the Winograd tile (0 or 4) are used.
  Int8Convolution(const MatMulForm& form, Convolution::Options geometry)
      : form_(form), geometry_(std::move(geometry)) {}

  const Convolution::Options& options() const { return geometry_.options(); }
  bool channels_last() const { return geometry_.options().layout == Layout::kChannelsLast; }
  const MatMulForm& form() const override { return form_; }
  OperatorPtr WithForm(const MatMulForm& form) const override;

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

  OperatorPtr InChannelsLast(const NodeInfo& node) const override;
  bool IsImageInput(int input) const override;
  bool NeedsChannelsLast(const NodeInfo& /*node*/) const override { return true; }

 private:
  // One packed matrix per group, or one for all the channels of a depthwise convolution.
  using Filters = std::vector<simd::PackedInt8>;

  absl::StatusOr<Filters> Pack(const Tensor& weights, simd::Int8Spread a) const;
  absl::Status Run(const simd::ConvShape& shape, RunContext& run) const;

  MatMulForm form_;
  Convolution geometry_;
  // The packed weights; null until constant weights are bound.
  std::shared_ptr<const Filters> filters_;
};

}  // namespace onnxd
