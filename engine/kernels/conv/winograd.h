// Winograd's minimal filtering, for 3x3 windows with stride and dilation 1. A tile of 4x4 outputs
// takes 36 multiplications in place of 144, and one of 2x2 takes 16 in place of 36. The packed
// weights are larger by 36/9 and 16/9.
#pragma once

#include <cstdint>

#include "engine/kernels/conv/filter.h"

namespace onnxd::simd {

// Whether there are enough channels.
bool FitsWinograd(const ConvWeights& weights);

// `tile` is 2 or 4.
FilterOr PackWinograd(const ConvWeights& weights, int tile);

struct ConvCost {
  // An estimate, only good for comparing algorithms.
  double cycles;
  int64_t packed_bytes;
};

// With `tile` 0, the cost of the direct algorithm. The weights' data is not read.
ConvCost CostOf3x3(const ConvWeights& weights, int64_t images, int64_t height, int64_t width,
                   int tile);

}  // namespace onnxd::simd
