// The int8 GEMM for an A that is mostly zeros, as after a ReLU. The sums are exactly those of the
// dense kernel. It needs AVX-512 with VNNI and VBMI2. Internal to the int8 kernels.
//
// Each row's non-zero values are listed, and taken four at a time. The four rows of B that they
// meet are interleaved into a quad on the spot. That takes two shuffles for each dot product, which
// on Zen 5 run beside it.
#pragma once

#include <cstdint>

#include "engine/kernels/int8/partition.h"
#include "engine/kernels/int8/tile.h"

namespace onnxd::simd {

// The columns that one row's sums hold in registers. A block must start at a multiple of this.
inline constexpr int64_t kSparseInt8Columns = 2 * kInt8StripColumns;

// The shape must be one for which SparseInt8Bytes is not 0.
Int8Partition PartitionSparseInt8(const Int8GemmShape& shape, int workers);

// One thread's scratch size, which is 0 if zeros are never skipped in a GEMM of this shape.
int64_t SparseInt8Bytes(const Int8GemmShape& shape);

// Decides from the sizes and a sample of A's rows.
bool PaysToSkipZeros(const Int8GemmArgs& args, const ColumnTerms& terms, int workers,
                     uint8_t* scratch);

// Takes a block that has not been staged. Stops early once the run is interrupted.
void MultiplySkippingZeros(const Int8Block& block, uint8_t* scratch, const Parallel& parallel);

}  // namespace onnxd::simd
