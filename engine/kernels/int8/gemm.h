// The exact product of two matrices of bytes, with their zero points taken off, and what becomes of
// its sums: they are stored, scaled to floats, or quantized again.
//
// B is cut into "quads": four consecutive rows of a panel of columns. VNNI multiplies a quad
// exactly, in one step. Without it, x86 is fastest with an instruction that adds neighbouring
// products in 16 bits and saturates. That is used only where the weights prove that it cannot:
//  - In each 16-bit lane, the positive weights may add up to 128 and the negative ones to -128,
//    since 255 * 128 fits. A quad that breaks the bound is stored as two quads of half the size.
//  - Two or four quads that keep the bound together are added in 16 bits and widened once, which
//    saves a quarter or more of the multiplications. Packing looks for such pairs and fours.
//
// After a ReLU few activations reach 128. It then pays to split A instead of B: without their high
// bits the bound is twice as wide, so nearly all quads join, and the few high bits are added apart.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"
#include "engine/kernels/int8/quantize.h"
#include "engine/tensor/dtype.h"

namespace onnxd::simd {

// Element (k, n) is data[k * depth_stride + n * column_stride].
struct Int8Matrix {
  const uint8_t* data;
  bool is_signed;
  int64_t depth;
  int64_t columns;
  int64_t depth_stride;
  int64_t column_stride;
};

// What A is likely to hold, as unsigned bytes. It bears on speed alone.
enum class ByteSpread : uint8_t { kAny, kMostlySmall };

// Four products at a time into 32 bits, which needs VNNI, or two at a time into 16.
enum class Int8Method : uint8_t { kDots, kPairs };

Int8Method FastestInt8Method();

// B as signed bytes, laid out for the SIMD target that packed it.
struct PackedInt8 {
  static absl::StatusOr<PackedInt8> Pack(const Int8Matrix& b, ByteSpread a = ByteSpread::kAny,
                                         Int8Method method = FastestInt8Method());
  // For depthwise convolution: a row of A is then `depth` pixels, which `locate` finds, and each
  // column of B meets only the same channel of those.
  static absl::StatusOr<PackedInt8> PackDepthwise(const Int8Matrix& b);

  // The bytes that a row of A takes while it is multiplied.
  int64_t a_width() const { return depthwise ? DepthwiseWidth(depth) : depth; }
  static int64_t DepthwiseWidth(int64_t depth) { return depth * int64_t{sizeof(uint8_t*)}; }

  // A run of quads: first the fours, then the pairs, then those that stand alone. For
  // Int8Method::kDots they all stand alone, in order.
  struct Panel {
    int64_t quads() const { return 4 * fours + 2 * pairs + singles; }

    int64_t first;
    int64_t fours;
    int64_t pairs;
    int64_t singles;
  };

  int64_t depth = 0;
  int64_t columns = 0;
  bool was_signed = true;
  bool depthwise = false;
  Int8Method method = Int8Method::kPairs;
  // Whether the quads need A's high bits taken out.
  bool splits_a = false;
  std::vector<Panel> panels;
  Buffer weights;
  // For each quad, as uint32: the row of B at which it starts.
  Buffer quad_rows;
  // If `splits_a`, each panel has one quad for every four rows. This is where, as uint32.
  Buffer quad_places;
  std::vector<int32_t> column_sums;
};

// One value for each column, one for all of them, or none.
template <typename T>
struct PerColumn {
  const T* data = nullptr;
  bool varies = false;
};

struct Int8Epilogue {
  // int32 takes the sums as they are. float32 and bytes take
  //   activation((sum + int_bias) * a_scale * b_scale + bias + addend).
  DType type = DType::kInt32;
  PerColumn<int32_t> int_bias;
  PerColumn<float> b_scales;
  PerColumn<float> bias;
  // Only a clamp for bytes.
  Activation activation;
  // For bytes.
  Int8Quantization output;

  // Laid out like C: floats for a float32 C, and otherwise bytes. In that case the product is
  // rounded to `product` before the addition, as when the two are separate operators.
  const void* addend = nullptr;
  Int8Quantization addend_quantization;
  Int8Quantization product;
};

struct Int8GemmArgs {
  int64_t rows = 0;
  // A is either in memory, or `gather` writes some of its rows, `stride` bytes apart, on demand. It
  // may write up to kGatherSlack bytes past the end of a row.
  const uint8_t* a = nullptr;
  int64_t a_stride = 0;
  std::function<void(int64_t first, int64_t count, uint8_t* to, int64_t stride)> gather;
  // For a depthwise B: writes the address of pixel k of row `first + i` to `to[k * stride + i]`,
  // unless it is padding.
  std::function<void(int64_t first, int64_t count, const uint8_t** to, int64_t stride)> locate;
  Int8Quantization a_quantization;

  const PackedInt8* b = nullptr;
  // Of B's own type.
  PerColumn<uint8_t> b_zeros;

  void* c = nullptr;
  int64_t c_stride = 0;
  Int8Epilogue epilogue;
};

inline constexpr int64_t kGatherSlack = 32;

int64_t Int8GemmScratchBytes(int64_t a_width, int64_t columns, int workers);

// Sums wrap around at 32 bits. Long products stop early once the run is interrupted.
void Int8Gemm(const Int8GemmArgs& args, std::byte* scratch, Parallel& parallel);

}  // namespace onnxd::simd
