// The exact GEMM of two int8 or uint8 matrices, with their zero points subtracted. Its epilogue
// stores the int32 sums, scales them to float32, or requantizes them.
//
// B is split into "quads": four consecutive rows of a panel of columns. VNNI multiplies a quad
// exactly, in one step. Without it, x86 is fastest with an instruction that adds neighbouring
// products in 16 bits and saturates. That instruction is used only where the weights rule out
// saturation:
//  - In each 16-bit lane, the positive weights may add up to 128 and the negative ones to -128,
//    since 255 * 128 fits. A quad that breaks the bound is stored as two quads of half the size.
//  - Two or four quads that keep the bound together are added in 16 bits and upcast once, which
//    saves a quarter or more of the multiplications. Packing looks for such pairs and fours.
//  - If many quads break the bound, B and A are "widened" to int16 instead, and multiplied in pairs
//    straight into 32 bits. B is upcast as it is loaded, so a weight still takes one byte.
//
// After a ReLU few activations reach 128. It then pays to split A instead of B: without their high
// bits the bound is twice as wide, so nearly all quads can be grouped, and the few high bits are
// added separately.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "engine/base/parallel.h"
#include "engine/kernels/elementwise/activation.h"
#include "engine/kernels/image/window.h"
#include "engine/kernels/int8/quantize.h"
#include "engine/tensor/dtype.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {

// Element (i, j) is data[i * k_stride + j * column_stride].
struct Int8Matrix {
  // An unsigned element counts as 128 less.
  int SignedAt(int64_t i, int64_t j) const {
    const uint8_t byte = data[i * k_stride + j * column_stride];
    return is_signed ? static_cast<int8_t>(byte) : byte - 128;
  }

  const uint8_t* data;
  bool is_signed;
  int64_t k;
  int64_t columns;
  int64_t k_stride;
  int64_t column_stride;
};

// A hint about the range of A's values, as uint8. It affects only the speed.
enum class Int8Spread : uint8_t { kAny, kMostlySmall };

// From the slowest to the fastest. A CPU that has one method has those before it too.
enum class Int8Method : uint8_t {
  kPairs,     // Sums two products at a time into 16 bits.
  kDots,      // Sums four into 32 bits: VNNI, or Arm's dot products.
  kMatrices,  // Multiplies 2x8 by 8x2 values: Arm's i8mm.
};

Int8Method FastestInt8Method();

// B as int8, laid out for the SIMD target that packed it. During a load, equal matrices share their
// memory.
struct PackedInt8 {
  static absl::StatusOr<PackedInt8> Pack(const Int8Matrix& b, Int8Spread a = Int8Spread::kAny,
                                         Int8Method method = FastestInt8Method());
  // For depthwise convolution: a row of A is then K pixels, which `locate` finds, and each
  // column of B is multiplied only by the matching channel of those pixels.
  static absl::StatusOr<PackedInt8> PackDepthwise(const Int8Matrix& b);

  // A contiguous range of quads: first the groups of four, then the pairs, then the single quads.
  // Except with Int8Method::kPairs, all quads are single, in order. With kMatrices each two are
  // interleaved, so that a column's eight weights are together.
  struct Panel {
    int64_t quads() const { return 4 * fours + 2 * pairs + singles; }

    int64_t first;
    int64_t fours;
    int64_t pairs;
    int64_t singles;
  };

  int64_t k = 0;
  int64_t columns = 0;
  bool was_signed = true;
  bool depthwise = false;
  Int8Method method = Int8Method::kPairs;
  // Whether the quads require A's high bits to be split off.
  bool splits_a = false;
  // Whether the products are of int16. A quad then holds its first two rows, and then its last two.
  bool widened = false;
  std::vector<Panel> panels;
  SharedWeights weights;
  // For each quad, as uint32: the row of B at which it starts.
  SharedWeights quad_rows;
  // If `splits_a`, each panel has one quad for every four rows. This table gives the position of
  // each such quad, as uint32.
  SharedWeights quad_places;
  std::vector<int32_t> column_sums;
  // Optionally, for a 3x3 convolution of stride 1: the result of PackInt8Winograd.
  SharedWeights winograd;
};

// One value per column, a single value for all columns, or empty.
template <typename T>
struct PerColumn {
  const T* data = nullptr;
  bool varies = false;
};

struct Int8Epilogue {
  // int32 takes the sums as they are. float32, int8 and uint8 take
  //   activation((sum + int_bias) * a_scale * b_scale + bias + addend).
  DType type = DType::kInt32;
  PerColumn<int32_t> int_bias;
  PerColumn<float> b_scales;
  PerColumn<float> bias;
  // For int8 and uint8 outputs, this must be a clamp.
  Activation activation;
  // The output's quantization, for int8 and uint8.
  Int8Quantization output;

  // Laid out like C: float32 for a float32 C, and otherwise 8-bit. In that case the GEMM's result
  // is quantized by `product` before the addition, as when the two are separate operators.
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
  // For a convolution, optionally: the window over the images at `a`, whose pixels lie `a_stride`
  // bytes apart. Common depthwise windows then run faster, without `locate`, and Winograd's
  // algorithm can run.
  std::span<const WindowAxis> axes;
  Int8Quantization a_quantization;

  const PackedInt8* b = nullptr;
  // B's zero points, in B's own element type.
  PerColumn<uint8_t> b_zeros;

  void* c = nullptr;
  int64_t c_stride = 0;
  Int8Epilogue epilogue;
};

inline constexpr int64_t kGatherSlack = 32;

struct Int8GemmShape {
  // The bytes that a row of A takes while it is multiplied. For a depthwise B, the row is a list of
  // addresses.
  int64_t a_width() const { return depthwise ? k * int64_t{sizeof(uint8_t*)} : k; }

  int64_t rows;
  int64_t k;
  int64_t columns;
  bool depthwise = false;
  // If B has weights for Winograd's algorithm, the result of CountWinogradTiles.
  int64_t winograd_tiles = 0;
};

// What follows is for a 3x3 convolution with a stride and a dilation of 1. See winograd.h.
struct Int8WinogradCost {
  // The time saved, in multiplications of the direct algorithm. It is 0 unless there is a clear
  // gain.
  double saved;
  int64_t packed_bytes;
};
int64_t CountWinogradTiles(int64_t images, int64_t height, int64_t width);
Int8WinogradCost CostOfInt8Winograd(const Int8GemmShape& shape,
                                    Int8Method method = FastestInt8Method());

// B's rows are [3, 3, channels]. Returns null weights if a sum could be too large to come out
// exact.
absl::StatusOr<SharedWeights> PackInt8Winograd(const Int8Matrix& b);

// The scratch size, which is also enough for fewer rows or columns. Only threads that would have
// work are counted.
int64_t Int8GemmScratchBytes(const Int8GemmShape& shape, int workers);

// Sums wrap around at 32 bits. Large GEMMs stop early once the run is interrupted.
void Int8Gemm(const Int8GemmArgs& args, std::byte* scratch, Parallel& parallel);

}  // namespace onnxd::simd
