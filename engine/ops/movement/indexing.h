// The two ways in which gathering and scattering operators address their data. Each turns indices
// into element offsets, so that the copying that follows is the same for all.
#pragma once

#include "engine/ops/common/operands.h"

namespace onnxd {

// GatherElements and ScatterElements: an index replaces one coordinate of its own position.
absl::Status CheckElementIndices(const ValueInfo& data, const ValueInfo& indices, int64_t axis);

// The shapes must have passed CheckElementIndices, and the indices must outlive this object.
class ElementOffsets {
 public:
  ElementOffsets(Dims data, const Tensor& indices, int64_t axis);

  // Writes the offsets of the indices from `begin` up to `end`, or refuses the first that is out of
  // range. Any number of threads may call it.
  absl::Status Write(int64_t begin, int64_t end, int64_t* offsets) const;

 private:
  template <typename Index>
  absl::Status WriteFor(int64_t begin, int64_t end, int64_t* offsets) const;

  const Tensor& indices_;
  int axis_;
  int64_t size_;
  // The data's strides, but 0 for the indexed axis.
  Shape strides_;
  int64_t index_stride_;
};

// GatherND and ScatterND: the last axis of the indices holds coordinates, which name a slice.
// Returns the shape of all the slices together, or nullopt while its rank is unknown.
absl::StatusOr<std::optional<Shape>> SlicesShape(const ValueInfo& data, const ValueInfo& indices,
                                                 int64_t batch_axes);
// Writes each slice's flat index among the data's slices, and returns the length of one slice.
// `slices` must hold OffsetsBytes(indices) bytes.
absl::StatusOr<int64_t> SliceNumbers(Dims data, const Tensor& indices, int batch_axes,
                                     int64_t* slices);

int64_t OffsetsBytes(const ValueInfo& indices);

// Fills `to` with the given positions, all in range, of the middle axis of `from`.
absl::Status TakeAlongAxis(const Tensor& from, AxisSplit split, Dims positions, Tensor& to,
                           Parallel& parallel);

}  // namespace onnxd
