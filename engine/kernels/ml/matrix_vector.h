// Evaluates one vector against each row of a matrix, for linear models and support vector machines.
#pragma once

#include <cstdint>

namespace onnxd::simd {

// `matrix` is [rows, width], and `results` gets one value for each row.
void DotWithRows(const float* vector, const float* matrix, int64_t rows, int64_t width,
                 float* results);
void SquaredDistanceToRows(const float* vector, const float* matrix, int64_t rows, int64_t width,
                           float* results);

}  // namespace onnxd::simd
