// The first step of packing a convolution's weights, which its algorithms share.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "engine/kernels/conv/filter.h"

namespace onnxd::simd {

// Calls `body` once for each panel of each group's output channels, in parallel during a load.
// `panel` is [inputs, taps, PanelWidth()], holds the channels from `first` on, and ends with the
// call.
absl::Status ForEachFilterPanel(
    const ConvWeights& weights,
    absl::FunctionRef<void(int64_t group, int64_t first, const float* panel)> body);

}  // namespace onnxd::simd
