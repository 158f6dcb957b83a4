// Makes each pixel of a channels-last image from a window of pixels of another: their largest
// value, or a weighted sum. Pooling, resizing and the overlap of a transposed convolution are all
// this.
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
  // From one pixel of a window to the next.
  int64_t step = 0;
};

struct PoolResize {
  enum class Kind : uint8_t { kSum, kMax };

  Kind kind = Kind::kSum;
  // kMax also takes int8 and uint8. For an empty window it gives the lowest finite value.
  DType dtype = DType::kFloat32;
  int64_t images = 1;
  int64_t image_stride = 0;
  // At least one.
  std::span<const PoolResizeAxis> axes;
  int64_t channels = 1;

  // For sums.
  const float* bias = nullptr;
  Activation activation;
};

// `out` is dense: [images, windows of each axis..., channels].
void PoolResizePixels(const PoolResize& args, const void* in, void* out, Parallel& parallel);

}  // namespace onnxd::simd
