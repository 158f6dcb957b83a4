// Cutting tensors into parts, and joining parts, while a run goes on.
#pragma once

#include <vector>

#include "engine/base/memory.h"
#include "engine/graph/operator.h"

namespace onnxd {

// Joins tensors of one type along an axis that they have, or along a new one. All their other sizes
// must agree.
absl::StatusOr<Tensor> JoinTensors(std::span<const Tensor> items, int64_t axis, bool new_axis,
                                   const RunContext& run);

// The part of `whole` that starts at `start` on an axis, and is as long there as `shape` makes it.
// It shares the elements where they are consecutive.
absl::StatusOr<Tensor> CutTensor(const Tensor& whole, int axis, int64_t start, Dims shape);

// `shape` with `size` inserted at an axis that counts in the longer shape.
absl::StatusOr<Shape> WithNewAxis(Dims shape, int64_t axis, int64_t size);

// Gathers what each iteration of a loop adds to one of its scan outputs.
class Stacker {
 public:
  absl::Status Add(const Value& item);
  void Reverse() { std::ranges::reverse(items_); }
  bool empty() const { return items_.empty(); }

  // With no items, the result is empty, and its other sizes are those that `item` knows.
  absl::StatusOr<Tensor> Stack(int64_t axis, const ValueInfo& item, const RunContext& run) const;

 private:
  std::vector<Tensor> items_;
  Reservation bookkeeping_;
};

}  // namespace onnxd
