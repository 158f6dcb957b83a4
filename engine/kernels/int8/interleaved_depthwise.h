// A 2-D int8 depthwise convolution that multiplies up to four lines of its window in one step. The
// results are exactly those of the general kernel. Internal to the int8 kernels.
#pragma once

#include "engine/kernels/int8/tile.h"

namespace onnxd::simd {

// Up to kLines lines of one image's output, and a range of their pixels.
struct DepthwiseTile {
  static constexpr int64_t kLines = 7;
  // The most pixels in the general kernel's tile, and in the 3x3 kernel's.
  static constexpr int64_t kPixels = 28;
  static constexpr int64_t kSlidingPixels = 128;
  // The most quads that a channel has in a window, and in the windows of one line of a tile.
  static constexpr int64_t kMaxWindowQuads = 32;
  static constexpr int64_t kMaxLineQuads = 128;

  int64_t image;
  int64_t line;
  int64_t pixel;
};

// True for a window of moderate size, weights without zero points, and an 8-bit result without an
// addend.
bool CanInterleaveDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms);

void RunInterleavedDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms,
                             Parallel& parallel);

// For a 3x3 window that has a stride of 1 or 2 and no dilation along the lines. Without AVX-512,
// the channels must fill a vector.
void SlideDepthwise3x3(const Int8GemmArgs& args, const ColumnTerms& terms,
                       const DepthwiseTile& tile);

}  // namespace onnxd::simd
