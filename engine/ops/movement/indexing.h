// The two ways in which gathering and scattering operators address their data. Each turns indices
// into element offsets, so that the copying that follows is the same for all.
#pragma once

#include "engine/ops/movement/operands.h"

namespace onnxd {

// GatherElements and ScatterElements: an index replaces one coordinate of its own position.
absl::Status CheckElementIndices(const ValueInfo& data, const ValueInfo& indices, int64_t axis);
// Writes one offset for each index. The shapes have passed CheckElementIndices.
absl::Status ElementOffsets(Dims data, const Tensor& indices, int64_t axis, int64_t* offsets);

// GatherND and ScatterND: the last axis of the indices holds coordinates, which name a slice.
// Gives the shape of all the slices together, or nothing while its rank is unknown.
absl::StatusOr<std::optional<Shape>> SlicesShape(const ValueInfo& data, const ValueInfo& indices,
                                                 int64_t batch_axes);
// Writes the number of each slice among all those of the data, and returns their length. `slices`
// must have room for OffsetsBytes(indices).
absl::StatusOr<int64_t> SliceNumbers(Dims data, const Tensor& indices, int batch_axes,
                                     int64_t* slices);

int64_t OffsetsBytes(const ValueInfo& indices);

// Fills `to` with the given positions, all in range, of the middle axis of `from`.
absl::Status TakeAlongAxis(const Tensor& from, AxisSplit split, Dims positions, Tensor& to,
                           Parallel& parallel);

}  // namespace onnxd
