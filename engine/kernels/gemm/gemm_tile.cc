// The order in which the tiles of a block are multiplied, and what each prefetches.
#include "engine/kernels/gemm/gemm_tile.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/kernels/common/row_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/gemm_tile.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/gemm/micro_kernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace gemm;
using enum WeightType;

// With AVX-512, many rows take two panels at once, in tiles of 5 or 6 rows. That needs a third
// fewer loads, which matters most when another hardware thread shares the core.
constexpr bool kPairsPanels = HWY_TARGET <= HWY_AVX3;
constexpr int kPairRows = 6;
// From here on the rows make at least one tile of 6, and the rest make tiles of 5 or 6.
constexpr int64_t kMinRowsForPairs = 26;

int64_t GetPanelWidth() { return kWidth; }
int64_t GetTileRows() { return kMaxRows; }

using TileKernel = void (*)(TileRun&, int64_t);

template <WeightType kType, int kVectors, int... kIndex>
constexpr std::array<TileKernel, kMaxRows> KernelsOf(std::integer_sequence<int, kIndex...>) {
  return {MultiplyTiles<kType, kIndex + 1, kVectors>...};
}

template <WeightType kType, int kVectors>
constexpr auto kKernels = KernelsOf<kType, kVectors>(std::make_integer_sequence<int, kMaxRows>());

template <WeightType kType>
TileKernel KernelFor(int64_t rows, int64_t columns) {
  if (kType == kFloat32 && columns <= kLanes) return kKernels<kFloat32, 1>[rows - 1];
  return kKernels<kType, 2>[rows - 1];
}

// Makes the next `tiles` tiles, of `rows` rows each, prefetch `bytes` bytes per step along K,
// starting at `from`. Returns the end of the prefetched range.
const char* PlanPrefetch(TileRun& run, const void* from, int64_t bytes, int64_t k_count,
                         int64_t rows, int64_t tiles) {
  run.fetch = static_cast<const char*>(from);
  run.fetch_step = Streams(rows) == 4 ? bytes : 2 * bytes;
  run.stream_bytes = run.fetch_step * (k_count >> 2) * tiles;
  return run.fetch + bytes * k_count * tiles;
}

void RunRowByRow(const GemmArgs& args) {
  TileRun run(args);
  const RowTiles tiles(args.rows, kMaxRows);
  const int64_t panels = args.b.columns / kWidth;
  const int64_t rest = args.b.columns % kWidth;
  // The next rows are prefetched, if they are contiguous.
  const bool dense = args.row_offsets == nullptr && args.a_stride == args.b.k;
  const int64_t bytes = dense ? CeilDiv(kMaxRows * sizeof(float), std::max<int64_t>(panels, 1)) : 0;
  run.column_step = kWidth;
  for (int64_t tile = 0, row = 0; tile < tiles.count; ++tile) {
    const int64_t rows = tiles.Rows(tile);
    PlanPrefetch(run, run.rows[0] + (dense ? 2 * kMaxRows * args.a_stride : 0), bytes, args.b.k,
                 rows, panels);
    run.columns = kWidth;
    if (panels > 0) KernelFor<kFloat32>(rows, kWidth)(run, panels);
    run.columns = rest;
    if (rest > 0) KernelFor<kFloat32>(rows, rest)(run, 1);
    SweepActivation(args, row, rows, 0, args.b.columns);
    Advance(run, rows, -RoundUp(args.b.columns, kWidth));
    row += rows;
  }
}

// One or two rows have too few accumulators to keep the FMA units busy, so they process several
// panels at once. Returns the number of columns done.
template <WeightType kType>
int64_t RunWideTiles(const GemmArgs& args, TileRun& run) {
  int64_t column = 0;
  const auto take_panels = [&](int64_t panels, TileKernel kernel) {
    run.column_step = panels * kWidth;
    const int64_t count = (args.b.columns - column) / (panels * kWidth);
    kernel(run, count);
    column += count * run.column_step;
  };
  if (args.rows == 1) take_panels(4, MultiplyTiles<kType, 1, 8>);
  take_panels(2, args.rows == 1 ? MultiplyTiles<kType, 1, 4> : MultiplyTiles<kType, 2, 4>);
  run.column_step = 0;
  return column;
}

// Multiplies rows that make one tile by the current panel. Memory sets the speed, so the tile
// prefetches every line, in order, a little ahead of itself.
template <WeightType kType>
HWY_INLINE void RunOnlyTile(TileRun& run, int64_t rows) {
  constexpr int64_t kDistance = 4 << 10;
  constexpr int64_t kRowBytes = RowFloats(kType) * sizeof(float);
  // With K = 0, B may be null.
  run.fetch = reinterpret_cast<const char*>(run.b) + (run.segment_length > 0 ? kDistance : 0);
  run.stream_bytes = kRowBytes;
  run.fetch_step = 4 * kRowBytes;
  run.row_step = rows;
  const bool is_tall = rows == kMaxRows && run.columns > kLanes;
  (is_tall ? MultiplyTiles<kType, kMaxRows, 2, false, 4> : KernelFor<kType>(rows, run.columns))(run,
                                                                                                1);
}

// Multiplies all rows by the current panel, and prefetches the panel at `next`.
template <WeightType kType, bool kKeeps>
HWY_INLINE void RunDownPanel(const GemmArgs& args, TileRun& run, const RowTiles& tiles,
                             const void* next) {
  const int64_t bytes = CeilDiv(RowFloats(kType) * sizeof(float), tiles.count + (kKeeps ? 1 : 0));
  const float* panel = run.b;
  if constexpr (kKeeps) {
    run.row_step = kMaxRows;
    next = PlanPrefetch(run, next, bytes, args.b.k, kMaxRows, 1);
    MultiplyTiles<kType, kMaxRows, 2, true>(run, 1);
    run.b = run.upcast;
  }
  for (const auto& [rows, count] : {std::pair(tiles.least + 1, tiles.longer),
                                    std::pair(tiles.least, tiles.count - tiles.longer)}) {
    if (count == 0) continue;
    run.row_step = rows;
    next = PlanPrefetch(run, next, bytes, args.b.k, rows, count);
    KernelFor<(kKeeps ? kFloat32 : kType)>(rows, run.columns)(run, count);
  }
  run.b = panel;
}

// The same for two panels at once. 16-bit weights are always kept.
template <WeightType kType>
void RunDownPair(const GemmArgs& args, TileRun& run, const void* next) {
  constexpr bool kKeeps = kType != kFloat32;
  const int64_t tiles = CeilDiv(args.rows, kPairRows);
  const int64_t short_tiles = tiles * kPairRows - args.rows;
  const float* panel = run.b;
  run.fetch = static_cast<const char*>(next);
  run.fetch_step = CeilDiv(4 * RowFloats(kType) * sizeof(float), tiles);
  run.stream_bytes = run.panel_stride * static_cast<int64_t>(sizeof(float));
  run.row_step = kPairRows;
  if constexpr (kKeeps) {
    MultiplyTiles<kType, kPairRows, 4, true>(run, 1);
    run.b = run.upcast;
    run.panel_stride = kMaxPanelFloats;
  }
  MultiplyTiles<kFloat32, kPairRows, 4>(run, tiles - short_tiles - (kKeeps ? 1 : 0));
  run.row_step = kPairRows - 1;
  MultiplyTiles<kFloat32, kPairRows - 1, 4>(run, short_tiles);
  run.b = panel;
  run.panel_stride = args.b.panel_stride;
}

// Upcasting takes one instruction for each vector of weights. So with kKeeps only the first tile
// does it, and keeps a float32 panel for the others.
template <WeightType kType, bool kKeeps>
HWY_NOINLINE void RunPanels(const GemmArgs& args) {
  // C is swept in parts of this many floats, which are still in cache.
  constexpr int64_t kSweepFloats = 8 << 10;
  HWY_ALIGN float upcast[kKeeps ? (kPairsPanels ? 2 : 1) * kMaxPanelFloats : 1];
  TileRun run(args);
  run.upcast = upcast;
  const RowTiles tiles(args.rows - (kKeeps ? kMaxRows : 0), kMaxRows);
  const bool pairs = kPairsPanels && args.rows >= kMinRowsForPairs;
  int64_t swept = 0;
  int64_t column = 0;
  if constexpr (!kKeeps) column = args.rows <= 2 ? RunWideTiles<kType>(args, run) : 0;
  while (column < args.b.columns) {
    const int64_t panels = pairs && column + 2 * kWidth <= args.b.columns ? 2 : 1;
    run.columns = std::min(kWidth, args.b.columns - column);
    column = std::min(column + panels * kWidth, args.b.columns);
    const void* next = column == args.b.columns && args.next_b != nullptr
                           ? args.next_b
                           : run.b + panels * run.panel_stride;
    if (!kKeeps && tiles.count == 1) {
      RunOnlyTile<kType>(run, args.rows);
    } else if (panels == 1) {
      RunDownPanel<kType, kKeeps>(args, run, tiles, next);
    } else if constexpr (kPairsPanels) {
      RunDownPair<kType>(args, run, next);
    }
    Advance(run, -args.rows, panels * kWidth);
    if ((column - swept) * args.rows >= kSweepFloats) {
      SweepActivation(args, 0, args.rows, swept, column - swept);
      swept = column;
    }
  }
  SweepActivation(args, 0, args.rows, swept, args.b.columns - swept);
}

void RunPanelByPanel(const GemmArgs& args) {
  // For two tiles, upcasting twice costs less than storing the panel and loading it again.
  const bool keeps = args.rows > 2 * kMaxRows;
  if (args.b.format.type == kBFloat16) {
    return keeps ? RunPanels<kBFloat16, true>(args) : RunPanels<kBFloat16, false>(args);
  }
  if constexpr (kHasFloat16) {
    if (args.b.format.type == kFloat16) {
      return keeps ? RunPanels<kFloat16, true>(args) : RunPanels<kFloat16, false>(args);
    }
  }
  RunPanels<kFloat32, false>(args);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(GetPanelWidth);
HWY_EXPORT(GetTileRows);
HWY_EXPORT(RunRowByRow);
HWY_EXPORT(RunPanelByPanel);

int64_t PanelWidth() { return HWY_DYNAMIC_DISPATCH(GetPanelWidth)(); }
int64_t TileRows() { return HWY_DYNAMIC_DISPATCH(GetTileRows)(); }
void MultiplyRowByRow(const GemmArgs& args) { HWY_DYNAMIC_DISPATCH(RunRowByRow)(args); }
void MultiplyPanelByPanel(const GemmArgs& args) { HWY_DYNAMIC_DISPATCH(RunPanelByPanel)(args); }

}  // namespace onnxd::simd
#endif
