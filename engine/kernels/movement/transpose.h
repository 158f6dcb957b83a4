// Copies between strided layouts. Transposing, slicing, broadcasting and tiling are all such
// copies.
#pragma once

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "engine/base/parallel.h"
#include "engine/tensor/dtype.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {

// A copy of every element of `shape`, planned once and run many times, by any number of threads.
// Strides are in elements. Those of the source may be zero or negative. Supports every element
// type, including strings.
class StridedCopy {
 public:
  StridedCopy(DType dtype, Dims shape, Dims from_strides, Dims to_strides);
  // A copy into a dense array.
  StridedCopy(DType dtype, Dims shape, Dims from_strides)
      : StridedCopy(dtype, shape, from_strides, Strides(shape)) {}

  // A transpose between dense arrays: axis i of the result is axis `permutation[i]` of `shape`.
  static StridedCopy Transposing(DType dtype, Dims shape, Dims permutation);

  // A copy between dense arrays, where `from` broadcasts to `to`.
  static StridedCopy Broadcasting(DType dtype, Dims from, Dims to);

  // True if the copy is of one contiguous range, in order, so that a view would do as well.
  bool is_one_run() const;

  // The pointers are to the elements at index 0 of every axis. The source and the destination must
  // not overlap.
  void Run(const void* from, void* to, Parallel& parallel) const;

  struct Axis {
    int64_t size = 1;
    int64_t from = 0;
    int64_t to = 0;
  };

 private:
  void RunBlocks(const std::byte* from, std::byte* to, int64_t begin, int64_t end) const;

  DType dtype_;
  int64_t width_;
  // Neighbouring axes are merged. The innermost two make a plane, which is split into blocks.
  absl::InlinedVector<Axis, 4> outer_;
  Axis rows_;
  Axis columns_;
  int64_t block_rows_ = 1;
  int64_t block_columns_ = 1;
  int64_t blocks_ = 0;
};

inline void Transpose(DType dtype, const void* from, Dims shape, Dims permutation, void* to,
                      Parallel& parallel) {
  StridedCopy::Transposing(dtype, shape, permutation).Run(from, to, parallel);
}

}  // namespace onnxd::simd
