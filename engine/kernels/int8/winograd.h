// Winograd's F(4x4, 3x3) in integers, whose sums are exactly those of the direct algorithm. It does
// a quarter of the multiplications, but on int16 values. Internal to the int8 kernels.
//
// The transformed inputs are at most 100 * 255 in magnitude. The weights' transform is scaled by 24
// along each axis to clear its fractions, which gives at most 144 * 128. All later arithmetic wraps
// around, and yields 576 times each sum, modulo 2^32. 576 is 9 * 64, and 9 has an inverse modulo
// 2^32, so that determines any sum below 2^25 in magnitude.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/kernels/int8/tile.h"

namespace onnxd::simd {

// The values of a transformed tile.
inline constexpr int64_t kWinogradPoints = 36;
// The weights are int16, as [strips, points, groups, pairs of channels, a group's columns, 2].
inline constexpr int64_t kWinogradGroupColumns = 16;

// 0 if the shape has no tiles.
int64_t Int8WinogradScratchBytes(const Int8GemmShape& shape, int workers);

bool PaysToRunWinograd(const Int8GemmArgs& args, const ColumnTerms& terms, int workers);

void RunInt8Winograd(const Int8GemmArgs& args, const ColumnTerms& terms, std::byte* scratch,
                     Parallel& parallel);

}  // namespace onnxd::simd
