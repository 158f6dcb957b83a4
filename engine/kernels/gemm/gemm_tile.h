// The dense GEMM kernels, which are compiled for each SIMD target. For gemm.cc alone.
#pragma once

#include <cstdint>

#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

inline constexpr int64_t kMaxBlockRows = 384;
// The limit on K times PanelWidth() in a block of more than TileRows() rows.
inline constexpr int64_t kMaxPanelFloats = 32 << 10;

// Each of these multiplies a cache-sized block of the GEMM. `args.segments` must not be empty.

// Multiplies each row tile of A by all panels of B, which must be float32. This order suits a small
// B.
void MultiplyRowByRow(const GemmArgs& args);
// Multiplies each panel by all rows, while the next panel is prefetched.
void MultiplyPanelByPanel(const GemmArgs& args);

}  // namespace onnxd::simd
