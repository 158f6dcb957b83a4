// QuantizeLinear and DequantizeLinear.
#pragma once

#include <cstdint>
#include <span>

#include "engine/base/parallel.h"
#include "engine/kernels/int8/quantize.h"
#include "engine/ops/image/layout.h"

namespace onnxd {

inline constexpr DTypeSet kInt8Types = {DType::kUint8, DType::kInt8};

class LinearQuantizer final : public ImageOperator {
 public:
  enum Input : uint8_t { kValues, kScale, kZero };

  struct Options {
    bool quantizes = false;
    int64_t axis = 1;
    // The block size for blocked quantization; otherwise 0.
    int64_t block_size = 0;
    // When undefined, the output's type follows from the zero point's or the scale's.
    DType output_type = DType::kUndefined;
    // The precision of the division; the scale's type when undefined.
    DType precision = DType::kUndefined;
    bool saturate = true;
  };

  explicit LinearQuantizer(const Options& options) : options_(options) {}

  const Options& options() const { return options_; }

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  Folding folding() const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  OperatorPtr InChannelsLast(const NodeInfo& node) const override;

 private:
  absl::Status CheckTypes(const NodeInfo& node) const;
  absl::Status CheckScaleShape(const NodeInfo& node) const;

  Options options_;
};

// Quantizes to uint8 like DynamicQuantizeLinear, over the values' own range.
simd::Int8Quantization QuantizeDynamically(std::span<const float> values, uint8_t* out,
                                           Parallel& parallel);

}  // namespace onnxd
