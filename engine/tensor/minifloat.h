// The 8-, 6- and 4-bit float types, as bit patterns in one byte.
#pragma once

#include <cstdint>

#include "engine/tensor/dtype.h"

namespace onnxd {

inline constexpr DTypeSet kMinifloatTypes = {
    DType::kFloat8E4M3FN, DType::kFloat8E4M3FNUZ, DType::kFloat8E5M2, DType::kFloat8E5M2FNUZ,
    DType::kFloat4E2M1,   DType::kFloat8E8M0,     DType::kFloat6E2M3, DType::kFloat6E3M2};

// The values of all 256 bit patterns of one of kMinifloatTypes. Every one is exact in a float.
const float* MinifloatValues(DType type);

inline float MinifloatToFloat(DType type, uint8_t bits) { return MinifloatValues(type)[bits]; }

// How a number becomes float8e8m0, which holds only powers of two. Ties of kNearest go up.
enum class PowerRounding : uint8_t { kUp, kDown, kNearest };

// Rounds to nearest, ties to even, or for float8e8m0 as `rounding` says. What is out of range
// becomes the largest finite value if `saturate`, and otherwise infinity or, in a type that has
// none, NaN. The 6- and 4-bit types have neither: they always saturate, and NaN becomes a zero.
uint8_t ToMinifloat(DType type, double value, bool saturate = true,
                    PowerRounding rounding = PowerRounding::kUp);

}  // namespace onnxd
