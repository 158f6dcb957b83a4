// How a GEMM's output is divided among threads. These are pure functions of the sizes.
#pragma once

#include <cstdint>

namespace onnxd::simd {

// The rows or the columns of C, which may be cut at multiples of `unit`.
struct GemmAxis {
  int64_t units() const { return (size + unit - 1) / unit; }
  // Where part `part` of `parts` nearly equal ones starts. Part `parts` starts at `size`.
  int64_t Start(int64_t part, int64_t parts) const;

  int64_t size;
  int64_t unit;
};

// Threads share out the `main` axis. This returns into how many bands to cut the `other` one as
// well: more than 1 if the main axis is too short for them all, or if squarer blocks would save
// much of the reading of A and B. With 1 or 2 threads it is 1. Both axes are not empty.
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
    // Of the machine: TileRows(), PanelWidth() and CacheFloats().
    int64_t tile_rows;
    int64_t panel_width;
    int64_t cache_floats;
  };

  // C is not empty.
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
  // The fewest items that are worth a range of their own.
  int64_t grain;
};

// False for a GEMM that takes a few microseconds, which stays on the calling thread.
bool IsWorthSplitting(int64_t rows, int64_t k, int64_t columns);

}  // namespace onnxd::simd
