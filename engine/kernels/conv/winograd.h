// Winograd's minimal filtering, for 3x3 windows without dilation. It takes fewer multiplications
// for a tile of outputs, and more memory for the weights:
//   stride  tile  multiplications  weights
//   1       4x4   36 for 144       36 for 9
//   1       2x2   16 for 36        16 for 9
//   2       2x2   25 for 36        25 for 9
// A layer with few input channels takes vertical_winograd.h instead, whatever the tile.
#pragma once

#include <cstdint>

#include "engine/kernels/conv/filter.h"

namespace onnxd::simd {

// Whether the weights have the channels for one of the Winograd kernels.
bool FitsWinograd(const ConvWeights& weights, int64_t stride);

// The weights must be finite.
FilterOr PackWinograd(const ConvWeights& weights, int tile, int64_t stride);

struct ConvCost {
  // An estimate, only good for comparing algorithms.
  double cycles;
  int64_t packed_bytes;
};

// With `tile` 0, the cost of the direct algorithm. The weights' data is not read. After a
// ReLU the direct algorithm skips zeros, which Winograd's transform would fill in.
ConvCost CostOf3x3(const ConvWeights& weights, int64_t images, int64_t height, int64_t width,
                   int tile, int64_t stride, bool follows_relu);

}  // namespace onnxd::simd
