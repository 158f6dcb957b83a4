// Slicing and concatenating tensors at run time.
#pragma once

#include <vector>

#include "engine/base/memory.h"
#include "engine/graph/operator.h"

namespace onnxd {

// Joins tensors of one type along an existing axis, or along a new one. All their other sizes
// must agree.
absl::StatusOr<Tensor> JoinTensors(std::span<const Tensor> items, int64_t axis, bool new_axis,
                                   const RunContext& run);

// The slice of `whole` that starts at `start` on `axis` and takes its length from `shape`. It is a
// view if the elements are contiguous.
absl::StatusOr<Tensor> CutTensor(const Tensor& whole, int axis, int64_t start, Dims shape);

// `shape` with `size` inserted at `axis`, which is relative to the resulting shape.
absl::StatusOr<Shape> WithNewAxis(Dims shape, int64_t axis, int64_t size);

// Gathers what each iteration of a loop adds to one of its scan outputs.
class Stacker {
 public:
  absl::Status Add(const Value& item);
  void Reverse() { std::ranges::reverse(items_); }
  bool empty() const { return items_.empty(); }

  // With no items, the result is empty, and its other sizes come from `item`.
  absl::StatusOr<Tensor> Stack(int64_t axis, const ValueInfo& item, const RunContext& run) const;

 private:
  std::vector<Tensor> items_;
  Reservation bookkeeping_;
};

}  // namespace onnxd
