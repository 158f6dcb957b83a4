#pragma once

#include <cstdint>
#include <utility>

#include "engine/ops/image/layout.h"
#include "engine/ops/image/window.h"

namespace onnxd {

// MaxPool, AveragePool, LpPool and their global forms.
class PoolOperator final : public ImageOperator {
 public:
  enum class Kind : uint8_t { kMax, kAverage, kLp };

  struct Options {
    Kind kind = Kind::kMax;
    // Whether the window is the whole image.
    bool global = false;
    Window window;
    bool count_include_pad = false;
    bool column_major_indices = false;
    float p = 2;
    Layout layout = Layout::kChannelsFirst;
  };

  explicit PoolOperator(Options options) : options_(std::move(options)) {}

  const Options& options() const { return options_; }

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;
  OperatorPtr InChannelsLast(const NodeInfo& node) const override;
  bool NeedsChannelsLast(const NodeInfo& node) const override {
    return !options_.global && HasVectorsOfChannels(node.input(0));
  }

 private:
  absl::StatusOr<simd::WindowAxes> Slide(Dims spatial) const;

  Options options_;
};

}  // namespace onnxd
