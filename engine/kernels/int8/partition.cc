#include "engine/kernels/int8/partition.h"

#include <algorithm>

namespace onnxd::simd {

Int8Partition::Int8Partition(const Int8GemmShape& shape, int64_t max_block_rows, int workers,
                             int64_t column_unit)
    : rows{shape.rows, kInt8TileRows}, columns{shape.columns, column_unit} {
  // The minimum number of multiplications per thread. An output's epilogue costs as much as 32 of
  // them.
  constexpr double kMinThreadWork = 400'000;
  const double work = static_cast<double>(shape.rows) * static_cast<double>(shape.columns) *
                      static_cast<double>(shape.k + 32);
  const double tiles = static_cast<double>(rows.units()) * static_cast<double>(columns.units());
  threads =
      static_cast<int>(std::clamp<double>(std::min(work / kMinThreadWork, tiles), 1, workers));

  const int64_t blocks = CeilDiv(shape.rows, max_block_rows);
  if (blocks < threads && columns.units() >= threads) {
    // Few rows and many columns: each thread reads only its own part of B.
    row_parts = std::max(blocks, ChooseBands(columns, rows, threads));
    column_parts = threads / row_parts;
    // A block count that does not divide the thread count would leave many threads idle.
    if (tasks() * 4 < int64_t{threads} * 3) column_parts = threads;
  } else {
    column_parts = ChooseBands(rows, columns, threads);
    row_parts = std::min(rows.units(), RoundUp(blocks, threads / column_parts));
  }
}

GemmBlockRange Int8Partition::Block(int64_t task) const {
  const int64_t row_part = task / column_parts;
  const int64_t column_part = task % column_parts;
  const int64_t row = rows.Start(row_part, row_parts);
  const int64_t column = columns.Start(column_part, column_parts);
  return {row, rows.Start(row_part + 1, row_parts) - row, column,
          columns.Start(column_part + 1, column_parts) - column};
}

}  // namespace onnxd::simd
