// The int8 GEMM where products are added straight into 32 bits: those of bytes on CPUs that can
// (see dot-inl.h), and otherwise those of a widened B. Here Int8Method::kPairs stands for the
// latter.
#include <array>
#include <cstring>
#include <utility>

#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/int8/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/dot.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/dot-inl.h"
#include "engine/kernels/int8/requantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

// The accumulators take three quarters of the registers. Arm's dot products need a register for
// each row too.
constexpr int MaxRows(Int8Method method) {
  return HWY_TARGET_IS_NEON && method != Int8Method::kMatrices ? 4 : 6;
}
constexpr int kMaxPanels = HWY_TARGET <= HWY_AVX3 || HWY_TARGET_IS_NEON ? 2 : 1;

// A step takes four bytes of each row of A. Widened, those meet only half of a quad.
constexpr int64_t StepBytes(Int8Method method) {
  return method == Int8Method::kPairs ? kQuadBytes / 2 : kQuadBytes;
}

// Where a tile writes 8-bit results, straight from its registers.
struct DotOutput {
  ByteRounder rounder;
  const int32_t* offsets;
  const float* scales;
  const float* biases;
  int64_t stride;
  int64_t columns;
};

struct DotTile {
  const uint8_t* a;
  int64_t a_stride;
  const int8_t* weights;
  const int32_t* column_sums;
  // The steps along K: groups of four values, or of two if B is widened.
  int64_t quads;
  // Each step prefetches a little of the next panel.
  const int8_t* ahead;
  int64_t ahead_step;
  int32_t* out;
  // If not null, the results go to `c` and not to `out`.
  const DotOutput* output;
  uint8_t* c;
};

#if HWY_TARGET_IS_NEON
// sdot takes signed values, so it is given A less 128, and the sums start from what that takes
// away.
template <int kRows, int kPanels>
HWY_INLINE void MultiplyDotTile(const DotTile& tile) {
  constexpr int kVectors = 2 * kPanels;
  Ints sums[kRows][kVectors];
  ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
    const Ints start = hn::ShiftLeft<7>(hn::LoadU(kInts, tile.column_sums + v * kLanes));
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] = start;
  }
  const int64_t panel_bytes = tile.quads * kQuadBytes;
  const auto add = [&]<int kQuads>(int64_t first) HWY_ATTR __attribute__((always_inline)) {
    Weights x[kRows];
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      const uint8_t* from = tile.a + r * tile.a_stride + 4 * first;
      const Bytes values = kQuads == 4 ? hn::LoadU(kBytes, from) : Broadcast4Bytes(from);
      x[r] = hn::BitCast(kWeights, hn::Xor(values, hn::Set(kBytes, 0x80)));
    }
    hwy::Prefetch(tile.ahead + first * tile.ahead_step);
    const int8_t* quads = tile.weights + first * kQuadBytes;
    ONNXD_UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Weights weights = hn::Load(
            kWeights, quads + v / 2 * panel_bytes + quad * kQuadBytes + v % 2 * kVectorBytes);
        ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
          DotAccumulateQuad(weights, x[r], quad, sums[r][v]);
        }
      }
    }
  };
  int64_t quad = 0;
  for (; quad + 4 <= tile.quads; quad += 4) add.template operator()<4>(quad);
  for (; quad < tile.quads; ++quad) add.template operator()<1>(quad);
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      hn::Store(sums[r][v], kInts, tile.out + r * kStrip + v * kLanes);
    }
  }
}

// Each accumulator is two rows by two columns. An odd last row is paired with itself.
template <int kRows, int kPanels>
HWY_INLINE void MultiplyMatrixTile(const DotTile& tile) {
  constexpr int kPairs = CeilDiv(kRows, 2);
  constexpr int kVectors = 4 * kPanels;
  Ints sums[kPairs][kVectors];
  ONNXD_UNROLLED for (auto& pair : sums) {
    ONNXD_UNROLLED for (Ints& sum : pair) sum = hn::Zero(kInts);
  }
  const int64_t panel_bytes = tile.quads * kQuadBytes;
  const auto add = [&]<int kQuads>(int64_t first) HWY_ATTR __attribute__((always_inline)) {
    const auto row = [&](int r) HWY_ATTR {
      const uint8_t* from = tile.a + std::min(r, kRows - 1) * tile.a_stride + 4 * first;
      return kQuads == 2 ? hn::LoadU(hn::Half<decltype(kBytes)>(), from)
                         : hn::LowerHalf(Broadcast4Bytes(from));
    };
    Bytes x[kPairs];
    ONNXD_UNROLLED for (int p = 0; p < kPairs; ++p) {
      x[p] = hn::Combine(kBytes, row(2 * p + 1), row(2 * p));
    }
    hwy::Prefetch(tile.ahead + first * tile.ahead_step);
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const int8_t* quads = tile.weights + first * kQuadBytes + v / 4 * panel_bytes;
      const Weights weights = kQuads == 2
                                  ? hn::Load(kWeights, quads + v % 4 * kVectorBytes)
                                  : TwoColumns(hn::Load(kWeights, quads + v % 4 / 2 * kVectorBytes),
                                               hn::Zero(kWeights), v % 2);
      ONNXD_UNROLLED for (int p = 0; p < kPairs; ++p) MatrixAccumulate(x[p], weights, sums[p][v]);
    }
  };
  int64_t quad = 0;
  for (; quad + 2 <= tile.quads; quad += 2) add.template operator()<2>(quad);
  if (quad < tile.quads) add.template operator()<1>(quad);
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; v += 2) {
      hn::Store(RowOfMatrices(sums[r / 2][v], sums[r / 2][v + 1], r % 2), kInts,
                tile.out + r * kStrip + v / 2 * kLanes);
    }
  }
}

#endif

template <int kRows, int kVectors>
HWY_INLINE void Requantize(const Ints (&sums)[kRows][kVectors], const DotOutput& output,
                           uint8_t* c) {
  const ByteRounder& rounder = output.rounder;
  const float* scales = output.scales;
  const float* biases = output.biases;
  const int64_t stride = output.stride;
  const int64_t columns = output.columns;
  const auto scaled = [&](int r, int v) HWY_ATTR {
    return Scale(sums[std::min(r, kRows - 1)][v], scales + v * kLanes, biases + v * kLanes);
  };
  const auto store = [&](auto bytes, int r) HWY_ATTR {
    const hn::DFromV<decltype(bytes)> d;
    if (HWY_TARGET <= HWY_AVX3) return hn::StoreN(bytes, d, c + r * stride, columns);
    hn::StoreU(bytes, d, c + r * stride);
  };
  if constexpr (kVectors == 4) {
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      store(rounder.InOrder(scaled(r, 0), scaled(r, 1), scaled(r, 2), scaled(r, 3)), r);
    }
  } else {
    const hn::Half<decltype(kBytes)> half;
    ONNXD_UNROLLED for (int r = 0; r < kRows; r += 2) {
      const Bytes both =
          rounder.InOrder(scaled(r, 0), scaled(r, 1), scaled(r + 1, 0), scaled(r + 1, 1));
      store(hn::LowerHalf(half, both), r);
      if (r + 1 < kRows) store(hn::UpperHalf(half, both), r + 1);
    }
  }
}

template <Int8Method kMethod, int kRows, int kPanels>
HWY_INLINE void MultiplyBroadcastTile(const DotTile& tile) {
  constexpr int kVectors = 2 * kPanels;
  Ints sums[kRows][kVectors];
  const uint8_t* rows[kRows];
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = tile.a + r * tile.a_stride;
  ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
    const Ints start = tile.output == nullptr ? hn::Zero(kInts)
                                              : hn::Load(kInts, tile.output->offsets + v * kLanes);
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] = start;
  }
  const int8_t* quad = tile.weights;
  const int8_t* ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step;
  constexpr int64_t kStepBytes = StepBytes(kMethod);
  const int64_t panel_bytes = tile.quads * kStepBytes;
  for (int64_t k = 0, end = 4 * tile.quads; k < end; k += 4, quad += kStepBytes) {
    Weights weights[kVectors];
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const int8_t* from = quad + v / 2 * panel_bytes + v % 2 * kStepBytes / 2;
      if constexpr (kMethod == Int8Method::kDots) {
        weights[v] = hn::Load(kWeights, from);
      } else {
        const hn::Half<decltype(kWeights)> half;
        weights[v] = hn::BitCast(kWeights, hn::PromoteTo(kShorts, hn::Load(half, from)));
      }
    }
    hwy::Prefetch(ahead);
    ahead += ahead_step;
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      const Bytes x = Broadcast4Bytes(rows[r] + k);
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        if constexpr (kMethod == Int8Method::kDots) {
          DotAccumulate(x, weights[v], sums[r][v]);
        } else {
          WideAccumulate(hn::BitCast(kShorts, x), hn::BitCast(kShorts, weights[v]), sums[r][v]);
        }
      }
    }
  }
  if (!HWY_TARGET_IS_NEON && tile.output != nullptr) return Requantize(sums, *tile.output, tile.c);
  int32_t* out = tile.out;
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      hn::Store(sums[r][v], kInts, out + r * kStrip + v * kLanes);
    }
  }
}

// Multiplies `count` tiles, and moves `tile` on past them.
template <Int8Method kMethod, int kRows, int kPanels>
HWY_NOINLINE void MultiplyTiles(DotTile& tile, int64_t count) {
  for (; count > 0; --count) {
#if HWY_TARGET_IS_NEON
    if constexpr (kMethod == Int8Method::kMatrices) {
      MultiplyMatrixTile<kRows, kPanels>(tile);
    } else if constexpr (kMethod == Int8Method::kDots) {
      MultiplyDotTile<kRows, kPanels>(tile);
    } else {
      MultiplyBroadcastTile<kMethod, kRows, kPanels>(tile);
    }
#else
    MultiplyBroadcastTile<kMethod, kRows, kPanels>(tile);
#endif
    tile.a += kRows * tile.a_stride;
    tile.ahead += tile.quads * tile.ahead_step;
    tile.out += kRows * kStrip;
    if (tile.output != nullptr) tile.c += kRows * tile.output->stride;
  }
}

template <Int8Method kMethod, int kPanels, int... kIndex>
void MultiplyPanels(const Int8Block& block, int64_t column, int32_t* sums, DotOutput* output,
                    std::integer_sequence<int, kIndex...>) {
  static constexpr std::array kKernels = {MultiplyTiles<kMethod, kIndex + 1, kPanels>...};
  const PackedInt8& b = *block.args.b;
  const PackedInt8::Panel& panel = b.panels[column / kPanelWidth];
  const int8_t* weights = b.weights.data<int8_t>() + panel.first * kQuadBytes;
  const RowTiles tiles(block.rows, MaxRows(kMethod));
  DotTile tile = {.a = b.widened ? reinterpret_cast<const uint8_t*>(block.wide) : block.a,
                  .a_stride = b.widened ? 2 * block.wide_stride : block.a_stride,
                  .weights = weights,
                  .column_sums = &b.column_sums[column],
                  .quads = panel.singles * (kQuadBytes / StepBytes(kMethod)),
                  .ahead = weights + kPanels * panel.singles * kQuadBytes,
                  .ahead_step = CeilDiv(kPanels * StepBytes(kMethod), tiles.count),
                  .out = sums,
                  .output = output};
  if (output != nullptr) {
    output->offsets = block.terms.offsets + column;
    output->scales = block.terms.scales + column;
    output->biases = block.terms.biases + column;
    output->stride = block.args.c_stride;
    output->columns = std::min(kPanels * kPanelWidth, b.columns - column);
    tile.c = static_cast<uint8_t*>(block.args.c) + block.first_row * output->stride + column;
  }
  if (tiles.longer > 0) kKernels[tiles.least](tile, tiles.longer);
  kKernels[tiles.least - 1](tile, tiles.count - tiles.longer);
}

template <Int8Method kMethod>
void MultiplyWith(const Int8Block& block, int64_t column, int64_t count, int32_t* sums,
                  DotOutput* output) {
  constexpr auto kHeights = std::make_integer_sequence<int, MaxRows(kMethod)>();
  int64_t n = 0;
  for (; n + (kMaxPanels - 1) * kPanelWidth < count; n += kMaxPanels * kPanelWidth) {
    MultiplyPanels<kMethod, kMaxPanels>(block, column + n, sums + n, output, kHeights);
  }
  if (n < count) MultiplyPanels<kMethod, 1>(block, column + n, sums + n, output, kHeights);
}

// Only AVX-512 can store part of a vector quickly.
bool RequantizesInRegisters(const Int8Block& block, int64_t count) {
  const Int8Epilogue& epilogue = block.args.epilogue;
  return !HWY_TARGET_IS_NEON && ElementSize(epilogue.type) == 1 && epilogue.addend == nullptr &&
         block.terms.b_zeros == nullptr && block.terms.rounds_in_range &&
         (HWY_TARGET <= HWY_AVX3 || count % kPanelWidth == 0);
}

bool MultiplyDotsOnTarget(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  auto multiply = MultiplyWith<Int8Method::kPairs>;
  if constexpr (kMayHaveDots) {
    if (block.args.b->method == Int8Method::kDots) multiply = MultiplyWith<Int8Method::kDots>;
  }
  if constexpr (kMayHaveMatrices) {
    if (block.args.b->method == Int8Method::kMatrices)
      multiply = MultiplyWith<Int8Method::kMatrices>;
  }
  if (!RequantizesInRegisters(block, count)) {
    multiply(block, column, count, sums, nullptr);
    return false;
  }
  DotOutput output = {ByteRounder(block.args.epilogue)};
  multiply(block, column, count, sums, &output);
  return true;
}

Int8Method FastestOnTarget() {
#if HWY_TARGET_IS_NEON
  if (CpuHasMatrices()) return Int8Method::kMatrices;
#endif
  return CpuHasDots() ? Int8Method::kDots : Int8Method::kPairs;
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(FastestOnTarget);
HWY_EXPORT(MultiplyDotsOnTarget);

Int8Method FastestInt8Method() { return HWY_DYNAMIC_DISPATCH(FastestOnTarget)(); }

bool MultiplyDots(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  return HWY_DYNAMIC_DISPATCH(MultiplyDotsOnTarget)(block, column, count, sums);
}

}  // namespace onnxd::simd
#endif
