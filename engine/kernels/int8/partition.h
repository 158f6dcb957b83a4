// How an int8 GEMM's output is divided among threads. This is a pure function of the sizes.
#pragma once

#include <cstdint>

#include "engine/kernels/gemm/partition.h"
#include "engine/kernels/int8/gemm.h"
#include "engine/kernels/int8/tile.h"

namespace onnxd::simd {

// A grid of blocks, each of which is one task.
struct Int8Partition {
  // C must not be empty. `max_block_rows` is a multiple of kInt8TileRows, and `column_unit` of
  // kInt8StripColumns.
  Int8Partition(const Int8GemmShape& shape, int64_t max_block_rows, int workers,
                int64_t column_unit = kInt8StripColumns);

  int64_t tasks() const { return row_parts * column_parts; }
  GemmBlockRange Block(int64_t task) const;

  GemmAxis rows;
  GemmAxis columns;
  // The number of threads that have enough work. Each needs scratch memory. The number never
  // decreases as rows are added.
  int threads;
  int64_t row_parts;
  int64_t column_parts;
};

}  // namespace onnxd::simd
