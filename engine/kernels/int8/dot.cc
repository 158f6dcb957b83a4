// The int8 GEMM on CPUs that add products of bytes straight into 32 bits. See dot-inl.h.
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

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

// The accumulators take three quarters of the registers. Arm's dot products need a register for
// each row too.
constexpr int MaxRows(Int8Method method) {
  return HWY_TARGET_IS_NEON && method == Int8Method::kDots ? 4 : 6;
}
constexpr int kMaxPanels = HWY_TARGET <= HWY_AVX3 || HWY_TARGET_IS_NEON ? 2 : 1;

struct DotTile {
  const uint8_t* a;
  int64_t a_stride;
  const int8_t* weights;
  const int32_t* column_sums;
  // K / 4: groups of four consecutive K values.
  int64_t quads;
  // Each step prefetches a little of the next panel.
  const int8_t* ahead;
  int64_t ahead_step;
  int32_t* out;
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

template <Int8Method kMethod, int kRows, int kPanels>
HWY_NOINLINE void MultiplyTile(const DotTile& tile) {
  if constexpr (kMethod == Int8Method::kMatrices) {
    MultiplyMatrixTile<kRows, kPanels>(tile);
  } else {
    MultiplyDotTile<kRows, kPanels>(tile);
  }
}
#else
template <Int8Method kMethod, int kRows, int kPanels>
HWY_NOINLINE void MultiplyTile(const DotTile& tile) {
  constexpr int kVectors = 2 * kPanels;
  Ints sums[kRows][kVectors];
  const uint8_t* rows[kRows];
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (Ints& sum : sums[r]) sum = hn::Zero(kInts);
    rows[r] = tile.a + r * tile.a_stride;
  }
  const int8_t* quad = tile.weights;
  const int8_t* ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step;
  const int64_t panel_bytes = tile.quads * kQuadBytes;
  for (int64_t k = 0, end = 4 * tile.quads; k < end; k += 4, quad += kQuadBytes) {
    Weights weights[kVectors];
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      weights[v] = hn::Load(kWeights, quad + v / 2 * panel_bytes + v % 2 * kVectorBytes);
    }
    hwy::Prefetch(ahead);
    ahead += ahead_step;
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      const Bytes x = Broadcast4Bytes(rows[r] + k);
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) DotAccumulate(x, weights[v], sums[r][v]);
    }
  }
  int32_t* out = tile.out;
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      hn::Store(sums[r][v], kInts, out + r * kStrip + v * kLanes);
    }
  }
}
#endif

template <Int8Method kMethod, int kPanels, int... kIndex>
void MultiplyPanels(const Int8Block& block, int64_t column, int32_t* sums,
                    std::integer_sequence<int, kIndex...>) {
  static constexpr std::array kKernels = {MultiplyTile<kMethod, kIndex + 1, kPanels>...};
  const PackedInt8& b = *block.args.b;
  const PackedInt8::Panel& panel = b.panels[column / kPanelWidth];
  const int8_t* weights = b.weights.data<int8_t>() + panel.first * kQuadBytes;
  const RowTiles tiles(block.rows, MaxRows(kMethod));
  DotTile tile = {.a = block.a,
                  .a_stride = block.a_stride,
                  .weights = weights,
                  .column_sums = &b.column_sums[column],
                  .quads = panel.singles,
                  .ahead = weights + kPanels * panel.singles * kQuadBytes,
                  .ahead_step = CeilDiv(kPanels * kQuadBytes, tiles.count),
                  .out = sums};
  for (int64_t i = 0; i < tiles.count; ++i) {
    const int64_t rows = tiles.Rows(i);
    kKernels[rows - 1](tile);
    tile.a += rows * tile.a_stride;
    tile.ahead += tile.quads * tile.ahead_step;
    tile.out += rows * kStrip;
  }
}

template <Int8Method kMethod>
void MultiplyWith(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  constexpr auto kHeights = std::make_integer_sequence<int, MaxRows(kMethod)>();
  int64_t n = 0;
  for (; n + (kMaxPanels - 1) * kPanelWidth < count; n += kMaxPanels * kPanelWidth) {
    MultiplyPanels<kMethod, kMaxPanels>(block, column + n, sums + n, kHeights);
  }
  if (n < count) MultiplyPanels<kMethod, 1>(block, column + n, sums + n, kHeights);
}

void MultiplyDotsOnTarget(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  if constexpr (kMayHaveMatrices) {
    if (block.args.b->method == Int8Method::kMatrices) {
      return MultiplyWith<Int8Method::kMatrices>(block, column, count, sums);
    }
  }
  MultiplyWith<Int8Method::kDots>(block, column, count, sums);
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

void MultiplyDots(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyDotsOnTarget)(block, column, count, sums);
}

}  // namespace onnxd::simd
#endif
