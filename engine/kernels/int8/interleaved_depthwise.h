// A 2-D int8 depthwise convolution that multiplies up to four lines of its window in one step. The
// results are exactly those of the general kernel. Internal to the int8 kernels.
#pragma once

#include "engine/kernels/int8/tile.h"

namespace onnxd::simd {

// True for a window of moderate size, weights without zero points, and an 8-bit result without an
// addend.
bool CanInterleaveDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms);

void RunInterleavedDepthwise(const Int8GemmArgs& args, const ColumnTerms& terms,
                             Parallel& parallel);

}  // namespace onnxd::simd
