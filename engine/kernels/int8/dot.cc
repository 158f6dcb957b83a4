// The int8 GEMM on CPUs with VNNI, which adds four products straight into 32 bits. It uses inline
// assembly because VNNI is independent of the Highway target: an AVX2 or AVX-512 CPU may or may not
// have it.
#include <array>
#include <utility>

#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/int8/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/dot.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
bool CpuHasVnni() { return __builtin_cpu_supports("avx512vnni") != 0; }
HWY_INLINE void DotAccumulate(Bytes x, Weights weights, Ints& sums) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(x.raw), "v"(weights.raw));
}
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
bool CpuHasVnni() { return __builtin_cpu_supports("avxvnni") != 0; }
HWY_INLINE void DotAccumulate(Bytes x, Weights weights, Ints& sums) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(x.raw), "x"(weights.raw));
}
#else
bool CpuHasVnni() { return false; }
HWY_INLINE void DotAccumulate(Bytes x, Weights weights, Ints& sums) {
  sums = hn::SumOfMulQuadAccumulate(kInts, x, weights, sums);
}
#endif

// The accumulators take three quarters of the registers.
constexpr int kMaxRows = 6;
constexpr int kMaxPanels = HWY_TARGET <= HWY_AVX3 ? 2 : 1;

struct DotTile {
  const uint8_t* a;
  int64_t a_stride;
  const int8_t* weights;
  // K / 4: groups of four consecutive K values.
  int64_t quads;
  // Each step prefetches a little of the next panel.
  const int8_t* ahead;
  int64_t ahead_step;
  int32_t* out;
};

template <int kRows, int kPanels>
HWY_NOINLINE void MultiplyDotTile(const DotTile& tile) {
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

template <int kPanels, int... kIndex>
void MultiplyPanels(const Int8Block& block, int64_t column, int32_t* sums,
                    std::integer_sequence<int, kIndex...>) {
  static constexpr std::array kKernels = {MultiplyDotTile<kIndex + 1, kPanels>...};
  const PackedInt8& b = *block.args.b;
  const PackedInt8::Panel& panel = b.panels[column / kPanelWidth];
  const int8_t* weights = b.weights.data<int8_t>() + panel.first * kQuadBytes;
  const RowTiles tiles(block.rows, kMaxRows);
  DotTile tile = {.a = block.a,
                  .a_stride = block.a_stride,
                  .weights = weights,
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

void MultiplyDotsOnTarget(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  constexpr auto kHeights = std::make_integer_sequence<int, kMaxRows>();
  int64_t n = 0;
  for (; n + (kMaxPanels - 1) * kPanelWidth < count; n += kMaxPanels * kPanelWidth) {
    MultiplyPanels<kMaxPanels>(block, column + n, sums + n, kHeights);
  }
  if (n < count) MultiplyPanels<1>(block, column + n, sums + n, kHeights);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(CpuHasVnni);
HWY_EXPORT(MultiplyDotsOnTarget);

Int8Method FastestInt8Method() {
  return HWY_DYNAMIC_DISPATCH(CpuHasVnni)() ? Int8Method::kDots : Int8Method::kPairs;
}

void MultiplyDots(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyDotsOnTarget)(block, column, count, sums);
}

}  // namespace onnxd::simd
#endif
