// The inner loop of paired.cc, for x86-64 alone.
#pragma once

#include <array>
#include <cstdint>

#include "engine/kernels/gemm/paired.h"

namespace onnxd::simd {

// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
inline constexpr int64_t kPairedRowStride = kMaxPairedK + 16;

// With n = k / 3, each row of A and column of B give the sum of
//   (a[i] + b[n + i]) * (a[n + i] + b[i]) for i < n, and a[i] * b[i] for i >= 2 * n.
struct PairedTile {
  // Rows that lie kPairedRowStride floats apart.
  const float* a;
  // A float32 panel.
  const float* b;
  // At least 3.
  int64_t k;
  // Receives [rows, panel width] floats.
  float* sums;
  // Three streams that lie `stream_bytes` apart are prefetched, `fetch_step` bytes for each i < n.
  const char* fetch;
  int64_t fetch_step;
  int64_t stream_bytes;
};

using PairedKernel = void (*)(const PairedTile&);

// Entry i takes i + 1 rows.
extern const std::array<PairedKernel, 5> kPairedKernelsAvx2;
extern const std::array<PairedKernel, 8> kPairedKernelsAvx512;

}  // namespace onnxd::simd
