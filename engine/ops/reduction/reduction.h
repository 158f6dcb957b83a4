// Reducing an array over some of its axes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "engine/base/parallel.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/tensor/dtype.h"
#include "engine/tensor/shape.h"

namespace onnxd {

// One flag for each axis.
using AxisSet = absl::InlinedVector<bool, 8>;
// Negative axes count from the back. An axis may be named twice.
absl::StatusOr<AxisSet> AxisSetOf(Dims axes, int rank);

// Calls `body` for each line along the middle axis of `split`: with its number, and with the index
// of its first element. Its elements are split.inner apart.
void ForEachLine(const AxisSplit& split, Parallel& parallel,
                 absl::FunctionRef<void(int64_t line, int64_t first)> body);

// Like ForEachLine, for groups of lines that a SIMD kernel can take at once: `count` consecutive
// rows if split.inner is 1, and otherwise `count` neighbouring columns.
void ForEachRunOfLines(const AxisSplit& split, Parallel& parallel,
                       absl::FunctionRef<void(int64_t line, int64_t first, int64_t count)> body);

enum class Reducer : uint8_t {
  kSum,
  kMean,
  kProduct,
  kSumOfSquares,
  kL1,
  kL2,
  kLogSum,
  kLogSumExp,
  kMin,
  kMax,
};

// The narrow types are here because the min or max of an empty set depends on the type's range.
using ReducibleTypes =
    TypeList<float, double, int32_t, int64_t, uint32_t, uint64_t, int8_t, uint8_t, bool>;

// Planned once, and run many times by any number of threads.
class Reduction {
 public:
  Reduction(Reducer reducer, DType dtype, Dims shape, const AxisSet& reduced);

  int64_t scratch_bytes() const { return scratch_bytes_; }
  void Run(const void* in, void* out, std::byte* scratch, Parallel& parallel) const;

 private:
  Reducer reducer_;
  DType dtype_;
  AxisSplit split_ = {1, 1, 1};
  // A transpose that makes the reduced axes adjacent; nullopt if no kept axis lies between them.
  std::optional<simd::StridedCopy> gather_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace onnxd
