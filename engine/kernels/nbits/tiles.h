// The parts of the block-quantized matmul that are compiled for each SIMD target. Internal.
#pragma once

#include <cstdint>

#include "engine/kernels/nbits/nbits.h"

namespace onnxd::simd {

// The part of C that one call computes, except for the activation.
struct NBitsBlock {
  const NBitsArgs& args;
  // A multiple of NBitsTileRows().
  int64_t first_row;
  int64_t rows;
  int64_t first_panel;
  int64_t end_panel;
};

// Consecutive values of a row of A that were rounded to int8 with one scale.
struct Int8Group {
  static constexpr int64_t kMaxSize = 32;
  static int64_t Size(const NBitsShape& b) { return std::min(kMaxSize, b.block_size); }
  static int64_t CountInRow(const NBitsShape& b) { return CeilDiv(b.k, Size(b)); }

  // For 4-bit weights the values at even positions start at byte 0 and the others at byte 16,
  // since they meet the low and the high halves of the codes' bytes. For 8 bits they are in order.
  int8_t values[kMaxSize];
  float scale;
  // The integer sums start from this, which accounts for the weights' default zero point.
  int32_t start;
  // The sum of the values, for other zero points.
  float sum;
};

int64_t NBitsTileRows();

// Rounds the rows of A from `first_row`, a multiple of NBitsTileRows(). `groups` is for all of A:
// tile after tile, each as [groups in a row, rows of the tile].
void QuantizeRows(const NBitsArgs& args, int64_t first_row, int64_t rows, Int8Group* groups);
void MultiplyInt8Rows(const NBitsBlock& block, const Int8Group* groups);

// Float32 sums are rounded into C after this many steps along K. The dense GEMM does not cut a K
// of this length any further, so it and the tiles here give the same bits.
inline constexpr int64_t kNBitsSlice = 512;
// With more rows than this, weights are dequantized into scratch memory for the dense GEMM.
inline constexpr int64_t kMaxRowsWithoutScratch = 12;
inline int64_t DequantizedFloats() { return 2 * PanelWidth() * kNBitsSlice; }

// `scratch` has DequantizedFloats(), if the block has that many rows.
void MultiplyFloatRows(const NBitsBlock& block, float* scratch);

}  // namespace onnxd::simd
