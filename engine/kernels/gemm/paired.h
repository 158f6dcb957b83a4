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

inline constexpr int64_t kMaxPairedRows = 196;
inline constexpr int64_t kMaxPairedK = 288;

// The estimated time of the kernel as a fraction of the dense kernel's, from the sizes and the CPU.
double PairedCost(const GemmArgs& args);

// Multiplies a block of at most kMaxPairedRows rows and kMaxPairedK steps of K. Neither the block
// nor `args.segments` may be empty.
void MultiplyPaired(const GemmArgs& args);

}  // namespace onnxd::simd
