#pragma once

#include <cstdint>

#include "engine/base/memory.h"

namespace onnxd::simd {

// Distributes rows evenly among tiles, since a tile of one or two rows takes as long as one of
// four.
struct RowTiles {
  RowTiles(int64_t rows, int64_t most)
      : count(CeilDiv(rows, most)), least(rows / count), longer(rows % count) {}

  int64_t Rows(int64_t tile) const { return least + (tile < longer ? 1 : 0); }

  int64_t count;
  int64_t least;
  // The number of leading tiles that have one extra row.
  int64_t longer;
};

}  // namespace onnxd::simd
