// Ways to cut a kernel's work into tasks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd::simd {

// Like Parallel::ForRanges, but each worker starts on a share of its own: the first worker on the
// start of [0, count), and so on. From one node to the next it then finds its part of an image in
// its own cache, which matters because reading another core's can be slower than reading memory.
// Shares are taken in shrinking ranges, and a worker that is done takes from the others'. Worker
// numbers and interruption are as for ForRanges.
void ForShares(Parallel& parallel, int64_t count, int64_t grain, Parallel::RangeBody body);

// Runs parts that each need `bytes` of scratch memory, until the run is interrupted. With
// `one_per_worker`, each worker takes whole parts. Otherwise the parts run in turn, and the workers
// share each through the Parallel that the body is given. `scratch` holds PartsScratchBytes.
void RunParts(Parallel& parallel, int64_t parts, bool one_per_worker, std::byte* scratch,
              int64_t bytes, absl::FunctionRef<void(int64_t, std::byte*, Parallel&)> body);
int64_t PartsScratchBytes(int workers, int64_t parts, bool one_per_worker, int64_t bytes);

}  // namespace onnxd::simd
