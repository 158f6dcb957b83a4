// The part of the GEMM that is compiled for each SIMD target. For gemm.cc alone.
#pragma once

#include <cstdint>

#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

inline constexpr int64_t kMaxBlockRows = 384;

// A part of the GEMM that stays in cache. Its `segments` are never empty.
struct GemmBlock {
  const GemmArgs& args;
  // With many rows or a small B, a few rows meet every panel before the next rows are read.
  // Otherwise each panel meets every row while the next panel is fetched.
  bool rows_outermost;
};

void MultiplyBlock(const GemmBlock& block);

// Writes the panels of `b` to `memory`, one after the other.
void PackPanels(const MatrixB& b, float* memory);

}  // namespace onnxd::simd
