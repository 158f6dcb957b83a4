// How a Winograd convolution is divided among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "engine/base/memory.h"

namespace onnxd::simd {

struct WinogradWork {
  // The total number of tiles over all images.
  int64_t tiles;
  // A block of tiles reads all the weights, so it should hold at least `least_block_tiles`. With
  // more than `most_block_tiles` it no longer fits in cache.
  int64_t least_block_tiles;
  int64_t most_block_tiles;
  // The number of GEMMs per block: one for each position of a transformed tile.
  int64_t positions;
  // The maximum number of slices that the output channels can be split into.
  int64_t most_slices;
};

struct WinogradPartition {
  int64_t blocks;
  // The number of slices of the output channels.
  int64_t slices;
  // If true, a worker does all three steps for one block and slice. If false, the blocks run
  // sequentially, and each step is parallelized: the input transform, then the GEMMs of every
  // position and slice, and then the output transform.
  bool one_per_worker;
};

constexpr WinogradPartition PartitionWinograd(const WinogradWork& work, int workers) {
  const int64_t blocks = std::max<int64_t>(work.tiles / work.most_block_tiles, 1);
  if (blocks >= workers || work.tiles >= work.least_block_tiles * workers) {
    return {std::min(RoundUp(blocks, workers), work.tiles), 1, true};
  }
  // With few tiles, split the output channels across threads. A few threads can each transform the
  // whole input, and so never wait for each other.
  constexpr int kMostRepeatedTransforms = 4;
  if (workers <= kMostRepeatedTransforms && work.most_slices >= workers) {
    return {blocks, workers, true};
  }
  // With four GEMMs or more for each worker, the last ones leave few threads idle.
  return {blocks, std::min(CeilDiv(4 * int64_t{workers}, work.positions), work.most_slices), false};
}

}  // namespace onnxd::simd
