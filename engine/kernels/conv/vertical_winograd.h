// Winograd's F(4, 3) down the columns only, for a 3x3 convolution of stride 1 with few input
// channels, such as a network's first layer. It does half the multiplications. With so few
// channels, the 2-D algorithm would spend more on storing and transforming its products than it
// saves. Here they stay in registers. Internal to winograd.cc.
#pragma once

#include <cstdint>

#include "engine/kernels/conv/winograd.h"

namespace onnxd::simd {

bool FitsVerticalWinograd(const ConvWeights& weights);

// The weights must fit, and be finite.
FilterOr PackVerticalWinograd(const ConvWeights& weights);

ConvCost CostOfVerticalWinograd(const ConvWeights& weights, int64_t images, int64_t height,
                                int64_t width);

}  // namespace onnxd::simd
