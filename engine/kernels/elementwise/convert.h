// Conversions between numeric element types.
#pragma once

#include <cstdint>

#include "engine/tensor/dtype.h"
#include "engine/tensor/minifloat.h"

namespace onnxd::simd {

// Cast options that apply only to the 8-bit float types.
struct Narrowing {
  bool saturate = true;
  PowerRounding rounding = PowerRounding::kUp;
};

// Converts between any two types except string and complex, like ONNX's Cast. Where Cast leaves
// float-to-integer conversion undefined, NaN becomes 0. Other values are clamped to the combined
// range of the target type and the signed type of the same width (at least int32), and then
// truncated to the target's width.
void Convert(DType from_type, const void* from, int64_t count, DType to_type, void* to,
             Narrowing narrowing = {});

}  // namespace onnxd::simd
