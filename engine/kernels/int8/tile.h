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
};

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
};

// Copies `width` bytes of each of the block's rows, XORed with `flip` and without their high bits.
// `to` may be the block's own `a`, and has space for whole vectors. Returns the number of entries
// written to `found`.
int64_t SplitHighBits(const Int8Block& block, int64_t width, uint8_t flip, uint8_t* to,
                      int64_t to_stride, HighBits* found);

void MultiplyInt8Block(const Int8Block& block);

// These compute the block's sums, with a row stride of one strip: for the panels that hold `count`
// columns of a strip, and for the one panel at `column`.
void MultiplyDots(const Int8Block& block, int64_t column, int64_t count, int32_t* sums);
void MultiplyDepthwisePanel(const Int8Block& block, int64_t column, int32_t* sums);

int64_t Int8PanelWidth();

// Appends the quads of the panel that starts at `column`, from quad `first` on: at most two for
// every four rows. Also gives the panel's column sums.
PackedInt8::Panel PackInt8Panel(const Int8Matrix& b, Int8Spread a, Int8Method method,
                                int64_t column, int64_t first, int8_t* weights, uint32_t* quad_rows,
                                int32_t* column_sums);

}  // namespace onnxd::simd
