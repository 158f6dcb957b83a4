// The float64 matmul. Nothing is packed in advance, so either operand may change between runs.
#pragma once

#include <cstdint>

namespace onnxd::simd {

// Element (i, j) is data[i * row_stride + j * column_stride].
struct Float64Matrix {
  const double* data;
  int64_t row_stride;
  int64_t column_stride;
};

// C = A * B, where A is [rows, K] and B is [K, columns]. C overlaps neither. Any size may be 0.
struct Float64GemmArgs {
  int64_t rows;
  int64_t k;
  int64_t columns;
  Float64Matrix a;
  Float64Matrix b;
  double* c;
  int64_t c_stride;
};

// Runs on the calling thread. It is fastest on blocks of up to about 100 rows, whose part of A
// stays in cache.
void Float64Gemm(const Float64GemmArgs& args);

}  // namespace onnxd::simd
