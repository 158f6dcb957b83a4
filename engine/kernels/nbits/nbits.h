// Matmul with weights of 4 or 8 bits that are quantized in blocks along K, and stay so in memory:
//   C = activation(A * W + bias + residual),  W = (code - zero point) * scale
// A row of C depends on that row of A alone, to the last bit, whatever the number of rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "engine/base/parallel.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/int8/gemm.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {

struct NBitsShape {
  // Whether these kernels take such weights. `block_size` is a power of 2.
  bool IsSupported() const {
    return (bits == 4 || bits == 8) && block_size >= 16 && block_size <= 256 && k > 0 &&
           columns > 0;
  }
  int64_t blocks() const { return CeilDiv(k, block_size); }
  // The zero point of weights that come without any.
  int default_zero() const { return 1 << (bits - 1); }

  int64_t k;
  int64_t columns;
  int64_t block_size;
  int bits;
};

// Weights as MatMulNBits stores them: column after column, each in whole blocks. The first code of
// a byte is in its low bits.
struct NBitsMatrix {
  NBitsShape shape;
  const uint8_t* codes;
  // [columns, blocks].
  const float* scales;
  // At most one of these. Packed zero points are stored like codes, and each column's start on a
  // byte.
  const uint8_t* packed_zeros = nullptr;
  const float* float_zeros = nullptr;
};

// The weights in panels of PanelWidth() columns, for the SIMD target that packed them. A panel is a
// sequence of blocks, and a block is a row of scales, an optional row of zero points, and rows of
// 32-bit words of codes. Scales and zero points take 16 bits if that changes none of them. During a
// load, equal matrices share their memory.
struct PackedNBits : NBitsShape {
  // The shape must be supported.
  static absl::StatusOr<PackedNBits> Pack(const NBitsMatrix& matrix);

  // Writes the K weights of one column.
  void DequantizeColumn(int64_t column, float* out) const;

  const std::byte* Panel(int64_t index) const { return memory.data() + index * panel_bytes; }

  WeightType scale_type = WeightType::kFloat32;
  WeightType zero_type = WeightType::kFloat32;
  bool has_zeros = false;
  // Where a block's zero points and codes start, in bytes.
  int64_t zeros_offset = 0;
  int64_t codes_offset = 0;
  int64_t block_bytes = 0;
  int64_t panel_bytes = 0;
  SharedWeights memory;
};

// A, C and the residual are dense. C does not overlap A.
struct NBitsArgs {
  int64_t rows = 0;
  const float* a = nullptr;
  const PackedNBits* b = nullptr;
  float* c = nullptr;
  // One for each column, or null.
  const float* bias = nullptr;
  // Null, or as large as C. It may be C itself.
  const float* residual = nullptr;
  Activation activation;

  // Rounds A to int8, with a scale for every 32 values of a row (16 if the blocks are that short),
  // and multiplies integers. A row with a NaN or an infinity then gives a row of NaN. The zero
  // points must be whole numbers in the range of the codes.
  bool quantizes_a = false;
  Int8Method method = FastestInt8Method();
};

int64_t NBitsScratchBytes(const NBitsShape& shape, int64_t rows, bool quantizes_a, int workers);

// Stops early once the run is interrupted.
void NBitsGemm(const NBitsArgs& args, std::byte* scratch, Parallel& parallel);

}  // namespace onnxd::simd
