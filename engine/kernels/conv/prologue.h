// A 1x1 convolution that prepares its own input: it joins images along their channels, scales and
// shifts each channel, and applies an activation. That happens a block of pixels at a time, so the
// prepared image never leaves the cache.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/kernels/conv/filter.h"

namespace onnxd::simd {

// input = activation(concatenation(parts) * scale + shift)
struct ConvPrologue {
  struct Part {
    const float* data;
    int64_t channels;
  };

  std::span<const Part> parts;
  // One value for each channel, or null.
  const float* scale = nullptr;
  const float* shift = nullptr;
  // If true, `scale` is [images, channels].
  bool scales_each_image = false;
  Activation activation;
};

struct PointwiseShape {
  int64_t images;
  // In each image. The output must not be empty.
  int64_t pixels;
  int64_t in_channels;
  int64_t out_channels;
};

int64_t PrologueScratchBytes(const PointwiseShape& shape, int workers);

// `filter` comes from PackDirect, and `operands.in` is ignored. The residual may be the output.
void RunWithPrologue(const ConvPrologue& prologue, const Filter& filter,
                     const PointwiseShape& shape, const ConvOperands& operands, Parallel& parallel);

}  // namespace onnxd::simd
