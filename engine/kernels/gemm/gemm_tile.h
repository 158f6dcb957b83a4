// The part of the GEMM that is compiled for each SIMD target. For gemm.cc alone.
#pragma once

#include <cstdint>

#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

inline constexpr int64_t kMaxBlockRows = 384;

// A cache-sized block of the GEMM. `args.segments` must not be empty.
struct GemmBlock {
  const GemmArgs& args;
  // The loop order. True, for many rows or a small B: each row tile of A is multiplied by all
  // panels of B. False: each panel is multiplied by all rows, while the next panel is prefetched.
  bool rows_outermost;
};

void MultiplyBlock(const GemmBlock& block);

// Writes the panels of `b` to `memory`, one after the other.
void PackPanels(const MatrixB& b, float* memory);

}  // namespace onnxd::simd
