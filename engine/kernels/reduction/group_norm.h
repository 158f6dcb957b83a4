// Group normalization of channels-last images.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"

namespace onnxd::simd {

// out = activation((in - mean) / sqrt(variance + epsilon) * scale + bias), with the mean and the
// variance of each group of neighbouring channels in each image. No size may be 0.
struct GroupNormalization {
  int64_t ScratchBytes() const;
  // The scale and the bias have one value for each channel. `out` may be `in`. The result is the
  // same on any number of threads.
  void Run(const float* in, const float* scale, const float* bias, float* out, std::byte* scratch,
           Parallel& parallel) const;

  int64_t images;
  int64_t pixels;
  int64_t channels;
  int64_t groups;
  float epsilon;
  Activation activation;
};

}  // namespace onnxd::simd
