// Convolutions on channels-last images. Each algorithm packs the weights in its own way.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"
#include "engine/kernels/image/window.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {

// Weights in ONNX's layout: [groups * outputs, inputs, taps], or for a transposed convolution
// [groups * inputs, outputs, taps].
struct ConvWeights {
  int64_t in_channels() const { return groups * inputs; }
  int64_t out_channels() const { return groups * outputs; }

  const float* data = nullptr;
  int64_t groups = 1;
  // Channels in each group.
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t taps = 1;
};

// The geometry of one convolution. The output must not be empty.
struct ConvShape {
  int64_t in_pixels() const { return batch * Product(axes, &WindowAxis::input); }
  int64_t out_pixels() const { return batch * Product(axes, &WindowAxis::output); }
  // Whether each output pixel reads the input pixel at the same position, and no other.
  bool is_pointwise() const {
    return std::ranges::all_of(axes, [](const WindowAxis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.pad_begin == 0 &&
             axis.output == axis.input;
    });
  }

  int64_t batch = 1;
  WindowAxes axes;
};

// out = activation(convolution(in) + bias + residual)
struct ConvOperands {
  const float* in = nullptr;
  float* out = nullptr;
  // The bias and the residual may each be null.
  const float* bias = nullptr;
  const float* residual = nullptr;
  Activation activation;
  std::byte* scratch = nullptr;
  // If not null, the filter sets this flag when NaN or infinity may have spread to outputs whose
  // windows are all finite. The caller must then call Filter::RunNonFinite.
  std::atomic<bool>* saw_non_finite = nullptr;
};

// Packed weights. Immutable, and valid for any image size.
class Filter {
 public:
  virtual ~Filter() = default;

  virtual int64_t ScratchBytes(const ConvShape& shape, int workers) const = 0;
  virtual void Run(const ConvShape& shape, const ConvOperands& operands,
                   Parallel& parallel) const = 0;

  // Computes the output again, slowly, after Run has set ConvOperands::saw_non_finite.
  virtual absl::Status RunNonFinite(const ConvShape& /*shape*/, const ConvOperands& /*operands*/,
                                    Parallel& /*parallel*/) const {
    return absl::OkStatus();
  }

  // Whether the residual may alias the output.
  virtual bool AddsInPlace() const { return false; }
};

using FilterOr = absl::StatusOr<std::shared_ptr<const Filter>>;

// Any convolution, as a GEMM that reads the image in place.
FilterOr PackDirect(const ConvWeights& weights);

// Depthwise: one input and one output channel per group, in 1-D or 2-D. A residual is not
// supported.
FilterOr PackDepthwise(const ConvWeights& weights);

// Any transposed convolution. A residual is not supported.
FilterOr PackTransposed(const ConvWeights& weights);

}  // namespace onnxd::simd
