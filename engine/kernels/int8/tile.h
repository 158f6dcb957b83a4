// The part of the int8 GEMM that is compiled for each SIMD target. Internal to the int8 kernels.
#pragma once

#include <cstdint>
#include <span>

#include "engine/kernels/int8/gemm.h"

namespace onnxd::simd {

// The epilogue processes sums in strips of this many columns, a whole number of panels on every
// target.
inline constexpr int64_t kInt8StripColumns = 64;
inline constexpr int64_t kInt8TileRows = 4;
inline constexpr int64_t kInt8MaxBlockRows = 96;

// The per-column terms that the epilogue applies to the sums, padded to whole strips.
struct ColumnTerms {
  int32_t* offsets;
  // B's zero points, as if B were signed. Null if they are all 0.
  int32_t* b_zeros;
  float* scales;
  float* biases;
  // For a depthwise B, a pixel of A's zero point.
  const uint8_t* padding;
  // Whether any sum, once scaled and added to the addend, is a number that rounds into int32. It is
  // for all but absurd scales.
  bool rounds_in_range;
};

inline int64_t TermBytes(int64_t columns) {
  return (4 * 4 + 1) * RoundUp(columns, kInt8StripColumns);
}

inline Int8GemmShape ShapeOf(const Int8GemmArgs& args) {
  return {args.rows, args.b->k, args.b->columns, args.b->depthwise};
}

// `memory` has TermBytes.
ColumnTerms ComputeTerms(const Int8GemmArgs& args, std::byte* memory);

// The high bits of four neighbouring elements of A.
struct HighBits {
  uint8_t bytes[4];
  uint32_t row;
  // The bytes' position in the row, divided by 4.
  uint32_t quad;
};

struct Int8Block {
  const Int8GemmArgs& args;
  const ColumnTerms& terms;
  // The block's rows of A, unsigned. Each can be read up to a multiple of 4 bytes.
  const uint8_t* a;
  int64_t a_stride;
  // Used instead of `a` if B is depthwise: the pixels' addresses, as [K, rows padded to whole
  // tiles].
  const uint8_t* const* taps;
  int64_t first_row;
  int64_t rows;
  // Must be the first column of a strip.
  int64_t first_column;
  int64_t columns;
  // The high bits that were split off from `a`.
  std::span<const HighBits> high_bits;
  // If B is widened, the rows of `a` as int16.
  const int16_t* wide;
  int64_t wide_stride;
};

// Copies `width` bytes of each of the block's rows, XORed with `flip` and without their high bits.
// `to` may be the block's own `a`, and has space for whole vectors. Returns the number of entries
// written to `found`.
int64_t SplitHighBits(const Int8Block& block, int64_t width, uint8_t flip, uint8_t* to,
                      int64_t to_stride, HighBits* found);

// Upcasts the block's rows, up to a multiple of 4 values.
void WidenRows(const Int8Block& block, int16_t* to, int64_t to_stride);

void MultiplyInt8Block(const Int8Block& block);

// Prefetches the block's part of C and of the addend, in the strip at `column`.
void PrefetchStrip(const Int8Block& block, int64_t column);
// Applies the epilogue to the block's sums for `count` columns of a strip, and writes them to C.
void StoreStrip(const Int8Block& block, int64_t column, int64_t count, const int32_t* sums);

// These compute the block's sums, with a row stride of one strip: for the panels that hold `count`
// columns of a strip, and for the one panel at `column`. MultiplyDots, which also takes a widened
// B, returns true if it has instead requantized the sums and written them to C.
bool MultiplyDots(const Int8Block& block, int64_t column, int64_t count, int32_t* sums);
void MultiplyDepthwisePanel(const Int8Block& block, int64_t column, int32_t* sums);

int64_t Int8PanelWidth();

// Appends the quads of the panel that starts at `column`, from quad `first` on: at most two for
// every four rows. Also gives the panel's column sums.
PackedInt8::Panel PackInt8Panel(const Int8Matrix& b, Int8Spread a, Int8Method method, bool widened,
                                int64_t column, int64_t first, int8_t* weights, uint32_t* quad_rows,
                                int32_t* column_sums);

}  // namespace onnxd::simd
