// A depthwise convolution together with the 1x1 convolutions before and after it. The stages are
// interleaved a few lines at a time, so the large intermediate activations never leave the cache.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/kernels/conv/filter.h"

namespace onnxd::simd {

class SeparableConv {
 public:
  struct Stage {
    // Null for a 1x1 stage that is left out.
    std::shared_ptr<const Filter> filter;
    const float* bias = nullptr;
    Activation activation;
  };

  // Channels of the input, of the depthwise stage, and of the output.
  int64_t in_channels = 0;
  int64_t channels = 0;
  int64_t out_channels = 0;
  Stage expand;
  Stage depthwise;
  Stage project;

  // `shape` is that of the depthwise stage, and has two axes.
  int64_t ScratchBytes(const ConvShape& shape, int workers) const;
  // The bias and the activation in `operands` are ignored. The residual goes to the last 1x1
  // stage.
  void Run(const ConvShape& shape, const ConvOperands& operands, Parallel& parallel) const;
};

}  // namespace onnxd::simd
