#pragma once

#include <cstdint>

#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {

// out = activation(in * scale + shift), with one scale and shift for each index of the split's
// middle axis. `out` may be `in`.
void ScaleShift(const float* in, AxisSplit split, const float* scale, const float* shift,
                const Activation& activation, float* out, Parallel& parallel);

}  // namespace onnxd::simd
