// A GEMM kernel that skips the zeros of A, such as the half of its values that a ReLU leaves. With
// finite weights its results equal the dense kernels', apart from the sign of a zero.
#pragma once

#include <cstdint>

#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

// The kernel multiplies one row of A at a time by this many panels.
inline constexpr int64_t kSparsePanels = 4;
inline constexpr int64_t kMaxSparseRows = 256;

// Whether the kernel takes such weights, if the rows of A come in segments of `length` values.
bool MaySkipZeros(int64_t length, int64_t columns, WeightFormat format);

// Whether skipping is valid and should be faster, judged from the sizes and a sample of A.
// `rival_cost` is the time to beat, as a fraction of the dense kernel's.
bool PaysToSkipZeros(const GemmArgs& args, double rival_cost = 1);

// Multiplies a block of at most kMaxSparseRows rows, whose columns are whole groups of
// kSparsePanels panels. Neither K nor `args.segments` may be empty.
//
// Both functions also take weights of WeightType::kRoundedPairs. Each float of A then holds a
// rounded pair too, K counts pairs, and a pair is skipped if both its values are zero.
void MultiplySkippingZeros(const GemmArgs& args);

}  // namespace onnxd::simd
