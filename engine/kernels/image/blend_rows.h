#pragma once

#include <cstdint>
#include <span>

namespace onnxd::simd {

// The fractional bits of BlendRows' weights, as in Pillow. Of an int32's other bits, 8 hold the
// sample, and 2 the sign and the overshoot of filters with negative lobes.
inline constexpr int kBlendWeightBits = 22;

// out[i] = the sum over r of weights[r] * rows[r * stride + i], for i below `count`, rounded half
// up and clamped to [0, 255]. `out` must not overlap the rows.
void BlendRows(const uint8_t* rows, int64_t stride, std::span<const int32_t> weights, int64_t count,
               uint8_t* out);

}  // namespace onnxd::simd
