// The three transforms of Winograd's algorithm, used only by winograd.cc. A tile's windows cover
// `size` by `size` pixels, and its transform has as many positions, each a vector of channels,
// `position_stride` floats apart. Sizes 4 and 6 are for stride 1, and 5 is for stride 2.
#pragma once

#include <cstdint>

#include "engine/kernels/elementwise/activation.h"

namespace onnxd::simd {

// Transforms work on a cache line of channels at a time, and need at least one.
inline constexpr int64_t kWinogradChannels = 16;

// `pixels` are those under the tile's windows, line by line.
void TransformInput(int size, const float* const* pixels, int64_t channels, float* transformed,
                    int64_t position_stride);

struct OutputTile {
  int64_t channels;
  // The part of the tile that lies in the image.
  int64_t height;
  int64_t width;
  int64_t pixel_stride;
  int64_t line_stride;
  const float* bias;
  const float* residual;
  Activation activation;
  float* out;
};

void TransformOutput(int size, const float* transformed, int64_t position_stride,
                     const OutputTile& output);

// Transforms a panel of [inputs, 9, PanelWidth()] into a panel of [inputs, PanelWidth()] for each
// position.
void TransformWeights(int size, const float* panel, int64_t inputs, float* transformed,
                      int64_t position_stride);

}  // namespace onnxd::simd
