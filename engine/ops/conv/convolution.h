#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "engine/kernels/conv/filter.h"
#include "engine/ops/common/epilogue.h"
#include "engine/ops/image/layout.h"
#include "engine/ops/image/window.h"

namespace onnxd {

// Conv and ConvTranspose: activation(convolution(x, weights) + bias + residual). The weights keep
// ONNX's layout in either layout of the images.
class Convolution final : public ImageOperator, public EpilogueOperator {
 public:
  enum Input : uint8_t { kImage, kWeights, kBias, kResidual };

  struct Options {
    // Reads the window and group attributes, which every kind of convolution has.
    static Options Read(NodeReader& node);

    Window window;
    int64_t groups = 1;
    bool transposed = false;
    Layout layout = Layout::kChannelsFirst;
    simd::Activation activation;
    // The side of a Winograd tile, or 0 for the direct algorithm.
    int winograd_tile = 0;
  };

  explicit Convolution(Options options, std::shared_ptr<const simd::Filter> filter = nullptr)
      : options_(std::move(options)), filter_(std::move(filter)) {}

  const Options& options() const { return options_; }

  // These take weights of a known shape that Infer has accepted. SizesOf leaves `data` null.
  simd::ConvWeights SizesOf(Dims weights) const;
  bool IsDepthwise(Dims weights) const;
  simd::FilterOr Pack(const Tensor& weights) const;

  // Checks the shapes of the image and the weights, and returns the output shape.
  absl::StatusOr<ImageShape> OutputShape(Dims image, Dims weights) const;
  // The kernel's geometry, for known shapes that OutputShape has accepted.
  simd::ConvShape GeometryOf(Dims image, Dims weights) const;

  // Infer without its check of the element types.
  absl::Status InferShapes(InferContext& ctx) const;

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

  OperatorPtr InChannelsLast(const NodeInfo& node) const override;
  bool IsImageInput(int input) const override { return input == kImage || input == kResidual; }
  bool NeedsChannelsLast(const NodeInfo& /*node*/) const override { return true; }

  bool HasActivation() const override { return !options_.activation.is_none(); }
  bool FuseActivation(const simd::Activation& activation, Node& node) const override;
  bool FuseResidual(const Graph& graph, ValueId residual, Node& node) const override;

 private:
  absl::StatusOr<simd::WindowAxes> Slide(Dims image, Dims weights) const;
  absl::Status RunUnplanned(const simd::ConvShape& shape, RunContext& run) const;

  Options options_;
  // The packed weights; null until constant weights are bound.
  std::shared_ptr<const simd::Filter> filter_;
};

}  // namespace onnxd
