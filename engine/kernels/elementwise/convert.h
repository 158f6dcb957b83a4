// Conversions between numeric element types.
#pragma once

#include <cstdint>

#include "engine/tensor/dtype.h"
#include "engine/tensor/minifloat.h"

namespace onnxd::simd {

// These matter only for the 8-bit float types.
struct Narrowing {
  bool saturate = true;
  PowerRounding rounding = PowerRounding::kUp;
};

// Between any two types but the string and complex ones, as ONNX's Cast. Where that leaves a float
// undefined as an integer: NaN becomes 0, and the rest is clamped to the range of the target and
// of the signed type of its width (at least int32), and then loses its high bits.
void Convert(DType from_type, const void* from, int64_t count, DType to_type, void* to,
             Narrowing narrowing = {});

}  // namespace onnxd::simd
