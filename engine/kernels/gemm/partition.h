// How a GEMM's output is divided among threads. These are pure functions of the sizes.
#pragma once

#include <cstdint>

namespace onnxd::simd {

// The rows or the columns of C, which may be split at multiples of `unit`.
struct GemmAxis {
  int64_t units() const { return (size + unit - 1) / unit; }
  // The start of part `part` when the axis is split into `parts` nearly equal parts. Part `parts`
  // starts at `size`.
  int64_t Start(int64_t part, int64_t parts) const;

  int64_t size;
  int64_t unit;
};

// The `main` axis is split across threads. Returns the number of bands to split the `other` axis
// into as well: more than 1 if the main axis is too short to occupy every thread, or if squarer
// blocks would save many reads of A and B. Returns 1 for 1 or 2 threads. Neither axis may be empty.
int64_t ChooseBands(GemmAxis main, GemmAxis other, int64_t threads);

struct GemmBlockRange {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
};

// The float32 GEMM's partition: a list of items, each one unit of the main axis within one band.
// Threads take ranges of the list.
struct GemmPartition {
  struct Sizes {
    int64_t rows;
    int64_t k;
    int64_t columns;
    // Hardware parameters: TileRows(), PanelWidth() and CacheFloats().
    int64_t tile_rows;
    int64_t panel_width;
    int64_t cache_floats;
  };

  // C must not be empty.
  GemmPartition(const Sizes& sizes, int workers);

  int64_t items() const { return bands * main.units(); }
  // The end of the band that holds `item`.
  int64_t BandEnd(int64_t item) const { return (item / main.units() + 1) * main.units(); }
  // The block of C for the items [begin, end), which lie in one band.
  GemmBlockRange Block(int64_t begin, int64_t end) const;

  // Whether the main axis is the rows.
  bool by_rows;
  GemmAxis main;
  GemmAxis other;
  int64_t bands;
  // The minimum number of items per range.
  int64_t grain;
};

// False for a GEMM that takes a few microseconds, which stays on the calling thread.
bool IsWorthSplitting(int64_t rows, int64_t k, int64_t columns);

}  // namespace onnxd::simd
