// Computes each pixel of a channels-last image as the maximum or a weighted sum of a window of
// input pixels. Pooling, resizing and the col2im step of a transposed convolution all use this
// kernel.
#pragma once

#include <cstdint>
#include <span>

#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"
#include "engine/tensor/dtype.h"

namespace onnxd::simd {

// The pixels that one output position reads, along one axis. Offsets are in elements.
struct PixelWindow {
  int64_t offset = 0;
  int64_t count = 0;
  // A pixel's weight is the product, over the axes, of `scale` and its entry in `weights`, if any.
  float scale = 1;
  const float* weights = nullptr;
};

struct PoolResizeAxis {
  // One for each output position.
  std::span<const PixelWindow> windows;
  // The stride between the pixels of a window.
  int64_t step = 0;
};

struct PoolResize {
  enum class Kind : uint8_t { kSum, kMax };

  Kind kind = Kind::kSum;
  // kMax also takes int8 and uint8. For an empty window it gives the lowest finite value.
  DType dtype = DType::kFloat32;
  int64_t images = 1;
  int64_t image_stride = 0;
  // There must be at least one axis.
  std::span<const PoolResizeAxis> axes;
  int64_t channels = 1;

  // Used only for weighted sums.
  const float* bias = nullptr;
  Activation activation;
};

// `out` is dense: [images, windows of each axis..., channels].
void PoolResizePixels(const PoolResize& args, const void* in, void* out, Parallel& parallel);

}  // namespace onnxd::simd
