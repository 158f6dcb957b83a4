// Chooses how weights are stored, and writes the panels that the GEMM reads.
#pragma once

#include <cstdint>
#include <span>

#include "engine/base/parallel.h"
#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {

// The format for `weights`, which make up one or more matrices of `matrix_size` elements. A 16-bit
// type is chosen only if it holds every weight exactly. If the run is interrupted, the result must
// not be used.
WeightFormat ChooseFormat(std::span<const float> weights, int64_t matrix_size, Parallel& parallel);

// Writes the panels of `b` to `memory`, one after the other.
void PackPanels(const MatrixB& b, WeightType type, float* memory);

// Converts `rows` rows of a float32 panel, which start `stride` floats apart, into consecutive rows
// of a panel of `type`.
void StorePanelRows(const float* from, int64_t stride, int64_t rows, WeightType type, float* to);

}  // namespace onnxd::simd
