// Ways to partition a kernel's work into tasks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd::simd {

// Like Parallel::ForRanges, but each worker starts on its own fixed slice: the first worker at the
// start of [0, count), and so on. From one node to the next, a worker then finds its part of an
// image in its own cache, which matters because reading another core's cache can be slower than
// reading memory. A slice is consumed in shrinking ranges, and a worker that finishes steals work
// from the others. Worker indices and interruption are as for ForRanges.
void ForShares(Parallel& parallel, int64_t count, int64_t grain, Parallel::RangeBody body);

// Runs parts that each need `bytes` of scratch memory, until the run is interrupted. With
// `one_per_worker`, each worker takes whole parts. Otherwise the parts run sequentially, each
// parallelized through the Parallel passed to the body. `scratch` holds PartsScratchBytes.
void RunParts(Parallel& parallel, int64_t parts, bool one_per_worker, std::byte* scratch,
              int64_t bytes, absl::FunctionRef<void(int64_t, std::byte*, Parallel&)> body);
int64_t PartsScratchBytes(int workers, int64_t parts, bool one_per_worker, int64_t bytes);

}  // namespace onnxd::simd
