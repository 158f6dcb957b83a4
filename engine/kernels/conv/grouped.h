// A 3x3 convolution whose groups are no wider than a SIMD vector. As a GEMM, each group would fill
// only a part of a panel.
#pragma once

#include "engine/kernels/conv/filter.h"

namespace onnxd::simd {

// True if each group has as many outputs as inputs, and a vector holds a whole number of groups.
// The caller must check that the nine taps are 3x3.
bool HasNarrowGroups(const ConvWeights& weights);

// The weights must be 3x3, with narrow groups.
FilterOr PackNarrowGroups(const ConvWeights& weights);

}  // namespace onnxd::simd
