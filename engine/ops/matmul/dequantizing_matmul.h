// Matmul with weights that stay in their stored form, and are dequantized a panel at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "engine/base/parallel.h"

namespace onnxd {

// Element `index` of unsigned values of 2, 4 or 8 bits, packed from the lowest bits of a byte up.
inline uint8_t PackedValue(const uint8_t* packed, int64_t index, int bits) {
  return packed[index * bits >> 3] >> (index * bits & 7) & ((1 << bits) - 1);
}

// One output channel's K weights, as packed values that are quantized in blocks:
//   weight = (value - zero point) * scale
struct QuantizedChannel {
  void Dequantize(int64_t k, float* out) const;

  int bits;
  int64_t block_size;
  const uint8_t* values;
  // One scale per block.
  const float* scales;
  // One zero point for each block: float32, or packed like the values from element
  // `first_packed_zero` on. With neither, it is 2^(bits - 1).
  const float* float_zeros = nullptr;
  const uint8_t* packed_zeros = nullptr;
  int64_t first_packed_zero = 0;
  // The block of each weight. If null, blocks are contiguous ranges of `block_size` weights.
  const int32_t* block_of = nullptr;
};

// C[rows, N] = A[rows, K] * W[N, K]^T + bias, with K and N at least 1.
struct DequantizingMatMul {
  // Writes row `channel` of W. Several threads call it at once.
  using Weights = absl::FunctionRef<void(int64_t channel, float* out)>;

  int64_t ScratchBytes(int workers) const;

  // `bias` may be null. Stops early once the run is interrupted.
  void Run(const float* a, int64_t rows, Weights weights, const float* bias, float* c,
           std::byte* scratch, Parallel& parallel) const;

  int64_t k;
  int64_t n;
};

}  // namespace onnxd
