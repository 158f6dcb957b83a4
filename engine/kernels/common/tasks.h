// Ways to cut a kernel's work into tasks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd::simd {

// Like Parallel::ForRanges, but each worker starts on a share of its own: the first worker on the
// start of [0, count), and so on. From one node to the next it then finds its part of an image in
// its own cache, which matters because reading another core's can be slower than reading memory.
// Shares are taken in shrinking ranges, and a worker that is done helps with the others'.
void ForShares(Parallel& parallel, int64_t count, int64_t grain,
               absl::FunctionRef<void(int64_t begin, int64_t end, int worker)> body);

// Runs parts that each need `bytes` of scratch memory, until the run is interrupted. Either each
// worker takes whole parts, and `scratch` has room for all the workers, or they share one part
// after another through the Parallel that the body is given.
void RunParts(Parallel& parallel, int64_t parts, bool one_per_worker, std::byte* scratch,
              int64_t bytes, absl::FunctionRef<void(int64_t, std::byte*, Parallel&)> body);

}  // namespace onnxd::simd
