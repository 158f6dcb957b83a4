#pragma once

#include <cstdint>

#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

// Reads the K weights of one column back from B, whose type must not be kRoundedPairs.
void UnpackColumn(const PackedB& b, int64_t column, float* out);

}  // namespace onnxd::simd
