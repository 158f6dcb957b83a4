// How one attention call is split into tasks.
#pragma once

#include <cstdint>

namespace onnxd::simd {

struct AttentionSizes {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t head_size;
  int64_t value_head_size;
  // The elements of one key or of one value are not contiguous, so both must be packed.
  bool strided = false;
};

// A task is one query part and one key part of one head of one sample.
struct AttentionPartition {
  // With one or two queries, as in decoding, packing the keys and values would cost more than it
  // saves, so they are read in place.
  bool in_place = false;
  // The number of queries whose scores are computed together.
  int64_t block_queries = 1;
  // Query part p takes the blocks p, p + query_parts and so on, which balances a causal mask.
  int64_t query_parts = 1;
  // Above 1 only if `in_place`. Each part takes a range of the keys, and the results are merged.
  int64_t key_parts = 1;
  int64_t tasks = 0;
  // The minimum number of tasks worth handing to a thread.
  int64_t grain = 1;
  // The number of threads used. Only these threads need scratch memory.
  int workers = 1;
  // True if the call is long enough to check for cancellation between blocks.
  bool is_long = false;
};

inline constexpr int64_t kMaxBlockQueries = 96;

// The hardware parameters that the partition depends on.
struct AttentionHardware {
  int workers;
  // The rows of one GEMM tile.
  int64_t tile_rows;
  // The size of one core's L2 cache.
  int64_t cache_floats;
};

AttentionPartition PartitionAttention(const AttentionSizes& sizes,
                                      const AttentionHardware& hardware,
                                      bool may_split_keys = true);

}  // namespace onnxd::simd
