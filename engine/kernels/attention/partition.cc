#include "engine/kernels/attention/partition.h"

#include <algorithm>

#include "engine/base/memory.h"
#include "engine/base/parallel.h"

namespace onnxd::simd {
namespace {

constexpr int64_t kMaxInPlaceQueries = 2;
// Shorter key parts would spend more on merging and on waking threads than they save.
constexpr int64_t kMinPartKeys = 256;
// Tasks vary in size; this many per thread balances the load.
constexpr int64_t kTasksPerWorker = 4;

// Work is counted in multiplications. An exponential costs about 16.
constexpr double kSoftmaxWork = 16;
constexpr double kMinWorkPerThread = 1 << 16;
constexpr double kLongWork = 1 << 26;

// A block's scores take at most a quarter of the cache. Blocks shrink further, down to four tiles,
// until there is one for each thread.
int64_t BlockQueries(const AttentionSizes& sizes, const AttentionHardware& hardware) {
  const int64_t tile = hardware.tile_rows;
  const int64_t in_cache = hardware.cache_floats / 4 / std::max<int64_t>(sizes.keys, 1);
  const int64_t per_thread =
      CeilDiv(sizes.queries, CeilDiv(hardware.workers, sizes.batch * sizes.heads));
  const int64_t wanted = std::min(in_cache / tile * tile, RoundUp(per_thread, tile));
  const int64_t largest = std::clamp(wanted, 4 * tile, kMaxBlockQueries / tile * tile);
  const int64_t blocks = CeilDiv(sizes.queries, largest);
  return std::min(sizes.queries, RoundUp(CeilDiv(sizes.queries, blocks), tile));
}

}  // namespace

AttentionPartition PartitionAttention(const AttentionSizes& sizes,
                                      const AttentionHardware& hardware, bool may_split_keys) {
  const int64_t heads = sizes.batch * sizes.heads;
  if (heads == 0 || sizes.queries == 0) return {};

  AttentionPartition partition = {.in_place = sizes.queries <= kMaxInPlaceQueries && !sizes.strided,
                                  .block_queries = BlockQueries(sizes, hardware)};
  const int64_t wanted_parts =
      heads % hardware.workers == 0 ? 1 : CeilDiv(kTasksPerWorker * hardware.workers, heads);
  if (!partition.in_place) {
    // Each query part packs its head's keys and values again.
    partition.query_parts = std::min(wanted_parts, CeilDiv(sizes.queries, partition.block_queries));
  } else if (may_split_keys && heads < hardware.workers) {
    partition.key_parts = std::clamp<int64_t>(sizes.keys / kMinPartKeys, 1, wanted_parts);
  }
  partition.tasks = heads * partition.query_parts * partition.key_parts;

  // Loading or packing a key costs about as much as scoring it against two queries.
  const double work = static_cast<double>(heads) * static_cast<double>(sizes.queries + 2) *
                      static_cast<double>(sizes.keys) *
                      (static_cast<double>(sizes.head_size + sizes.value_head_size) + kSoftmaxWork);
  const auto useful_threads = static_cast<int64_t>(
      std::clamp(work / kMinWorkPerThread, 1.0, static_cast<double>(partition.tasks)));
  partition.grain = partition.tasks / useful_threads;
  partition.workers = Parallel::WorkersFor(hardware.workers, partition.tasks, partition.grain);
  partition.is_long = work > kLongWork;
  return partition;
}

}  // namespace onnxd::simd
