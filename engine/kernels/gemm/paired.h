// A GEMM kernel that trades a third of its multiplications for additions, on CPUs whose adders work
// beside their multipliers. It uses Winograd's inner product of 1968:
//   a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1
// The last two terms are summed once for each row of A and once for each column of B.
//
// Its rounding differs from the other kernels'. A row's result does not depend on the other rows,
// and NaN and infinities appear where a plain loop puts them. Weights that are whole numbers, or
// that pick out a few inputs, get a plain loop's accuracy.
#pragma once

#include <cstdint>

#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

inline constexpr int64_t kMaxPairedRows = 256;
// The rounding error grows with this length. 288 is up to 3% faster, with a sixth more error.
inline constexpr int64_t kMaxPairedK = 192;

// The estimated time of the kernel as a fraction of the dense kernel's, from the sizes and the CPU.
double PairedCost(const GemmArgs& args);

// The number of floats that SumPanels writes, or 0 if the kernel would never take such weights on
// this CPU. `b` needs no data.
int64_t PanelSumsSize(const PackedB& b, int64_t slice_length);

// Measures `b` in slices of at most kMaxPairedK steps of K, and writes the sums to `memory`. If the
// run is interrupted, the result must not be used.
PanelSums SumPanels(const PackedB& b, int64_t slice_length, float* memory, Parallel& parallel);

// Multiplies a block of at most kMaxPairedRows rows and kMaxPairedK steps of K. Neither the block
// nor `args.segments` may be empty.
void MultiplyPaired(const GemmArgs& args);

}  // namespace onnxd::simd
