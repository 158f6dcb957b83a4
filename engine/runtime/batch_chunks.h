// Runs a large batch a few samples at a time, so that its memory does not grow with the batch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/runtime/executor.h"

namespace onnxd {

// The samples in each chunk, for a batch that needs `arena_bytes` when it runs whole.
int64_t SamplesPerChunk(int64_t batch_size, int64_t arena_bytes, int workers,
                        int64_t memory_budget);

// Returns the same result as lease.Run. The graph's samples must be proved independent (see
// Batching).
absl::StatusOr<std::vector<Value>> RunInChunks(Program::Lease& lease,
                                               std::span<const Value> inputs);

}  // namespace onnxd
