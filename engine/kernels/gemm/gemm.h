// The float32 GEMM under MatMul, convolution and recurrent layers:
//   C = activation(alpha * A * B + bias + residual)
// A is [rows, K] and is read in place. B is [K, columns] and is packed first.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {

// How many columns of B make a panel, and how many rows of A are multiplied at once. Both depend on
// the SIMD target, so packed data is valid only for the target that packed it.
int64_t PanelWidth();
int64_t TileRows();

// Unpacked B: element (i, j) is data[i * k_stride + j * column_stride]. Packing is
// fast when either stride is 1.
struct MatrixB {
  const float* data;
  int64_t k;
  int64_t columns;
  int64_t k_stride;
  int64_t column_stride;
};

// How packed weights are stored. The arithmetic is float32, except with kRoundedPairs.
enum class WeightType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  // For the kernel of bf16.h. Each 32-bit word has one column's weights for two steps along K, so
  // PackedB::Rows must not split a pair. An odd last row is stored as with kBFloat16.
  kRoundedPairs,
};

struct WeightFormat {
  // The size of one row of a panel, counted in floats.
  int64_t RowFloats() const { return PanelWidth() / (type == WeightType::kFloat32 ? 1 : 2); }

  WeightType type = WeightType::kFloat32;
  // True if every weight is known to be finite, so that the zeros of A may be skipped.
  bool finite = false;
};

// What the kernel of paired.h must know about B. Without it, that kernel measures each panel in
// every run. K is cut into slices, and each panel has two rows of sums for each slice.
struct PanelSums {
  // Whether a column with this mean square may be paired as it is, with rows of the unit's size.
  bool IsNearUnit(float mean_square) const {
    return mean_square >= unit * unit / 16 && mean_square <= unit * unit * 16;
  }

  const float* data = nullptr;
  int64_t panel_stride = 0;
  int64_t slice_length = 0;
  // The power of two nearest to a typical column's root mean square.
  float unit = 1;
  // The share of the panels that the kernel must copy before it multiplies them.
  float copied = 1;
};

// B in panels, each [K, PanelWidth()], the last one padded with zeros. A non-owning view. With a
// 16-bit type, each float of `data` holds the bits of two weights.
struct PackedB {
  // `first` must be a multiple of PanelWidth().
  PackedB Columns(int64_t first, int64_t count) const;
  // The result keeps its `sums` only if the rows are one of their slices.
  PackedB Rows(int64_t first, int64_t count) const;

  const float* data = nullptr;
  int64_t k = 0;
  int64_t columns = 0;
  int64_t panel_stride = 0;
  WeightFormat format = {};
  PanelSums sums = {};
};

// The number of floats that PackB writes, rounded up so that what follows them stays aligned.
int64_t PackedSize(int64_t k, int64_t columns, WeightFormat format = {});

// Zeroes the alignment padding that PackedSize adds. PackB leaves it unwritten, and ShareWeights
// would compare it.
void ZeroPackedTail(int64_t k, int64_t columns, float* memory, WeightFormat format = {});

// `memory` has PackedSize floats, and is best aligned to kAlignment.
PackedB PackB(const MatrixB& b, float* memory);
// Stops early once the run is interrupted.
PackedB PackB(const MatrixB& b, float* memory, Parallel& parallel);

// A packed constant B that owns its memory. Copies share that memory, as do all equal matrices
// packed during a load. A large matrix is stored in 16 bits if that changes none of its values,
// or if the load asks for bfloat16.
struct PackedWeights : PackedB {
  static absl::StatusOr<PackedWeights> Pack(const MatrixB& b);

  SharedWeights memory;
};

struct Epilogue {
  float alpha = 1;
  // One bias per column, or null.
  const float* bias = nullptr;
  // [rows, columns], or null. It may be C itself, to accumulate.
  const float* residual = nullptr;
  int64_t residual_stride = 0;
  Activation activation;
};

// Strides are in elements. C overlaps neither A nor B. Any size may be 0.
struct GemmArgs {
  int64_t rows = 0;
  const float* a = nullptr;
  int64_t a_stride = 0;
  PackedB b;
  float* c = nullptr;
  int64_t c_stride = 0;
  Epilogue epilogue;

  // For convolutions, whose A is never stored as a matrix. If given, row i starts at
  // a + row_offsets[i], and consists of equal-length segments, at the offsets in `segments` from
  // that start.
  const int64_t* row_offsets = nullptr;
  std::span<const int64_t> segments;

  // The panel that the caller will use next, if it does not follow the last of B. Only a prefetch
  // hint.
  const float* next_b = nullptr;

  // The same GEMM restricted to a range of rows, or to a range of columns that starts on a panel
  // boundary.
  GemmArgs Rows(int64_t first, int64_t count) const;
  GemmArgs Columns(int64_t first, int64_t count) const;
};

// Runs on the calling thread, for use inside a task. Neither overload needs scratch memory, but
// each may use 430 KiB of stack.
void Gemm(const GemmArgs& args);
// Small GEMMs stay on the calling thread. Large ones stop early once the run is interrupted.
void Gemm(const GemmArgs& args, Parallel& parallel);

}  // namespace onnxd::simd
