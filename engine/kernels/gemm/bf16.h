// The GEMM in bfloat16, for a load that asks for it. A and B are rounded to nearest even, and the
// sums and the epilogue are float32. The CPU takes subnormal operands and sums as zero. A row's
// result depends on neither the other rows nor the threads.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

// The kernel multiplies this many panels at once.
inline constexpr int64_t kBf16Panels = 2;

// Whether this CPU multiplies bfloat16 faster than float32.
bool HasFastBf16();

// Whether the load on this thread packs a matrix of this size as WeightType::kRoundedPairs. A
// narrow matrix stays in float32, which is as fast for it. So does one with a short K, which would
// gain little and add the most error.
bool PacksRoundedPairs(int64_t k, int64_t columns);

// Writes `k` rows of a panel of WeightType::kRoundedPairs. `row(i)` gives PanelWidth() floats. `k`
// may be odd only if these are the panel's last rows.
void StoreRoundedPairs(absl::FunctionRef<const float*(int64_t)> row, int64_t k, float* to);

// Runs a GEMM whose B is of WeightType::kRoundedPairs. `args.segments` must not be empty.
void MultiplyInBf16(const GemmArgs& args);

}  // namespace onnxd::simd
