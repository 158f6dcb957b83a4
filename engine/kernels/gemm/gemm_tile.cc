#include "engine/kernels/gemm/gemm_tile.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "engine/kernels/common/row_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/gemm_tile.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = hn::MaxLanes(D());
constexpr int64_t kWidth = 2 * kLanes;
// With 16 vector registers, 12 accumulators fill them. With 32, the row pointers are the limit, and
// 16 accumulators are enough to hide latency.
constexpr int kMaxRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 6;

int64_t GetPanelWidth() { return kWidth; }
int64_t GetTileRows() { return kMaxRows; }

// A sequence of tiles, down one panel or across one group of rows. Kernels read this struct from
// memory as they go, which leaves every register to the inner loop.
struct TileRun {
  // Fields common to all tiles of a block.
  const int64_t* segments;
  const int64_t* segments_end;
  int64_t segment_length;
  int64_t panel_stride;
  int64_t c_stride;
  Epilogue epilogue;
  float low;
  float high;
  // Whether to prefetch C: with a very small K, the kernel would wait for its own stores.
  bool prefetches_c;

  // The next tile. Its bias and residual are in `epilogue`.
  const float* const* rows;
  const float* b;
  float* c;
  // Less than the tile's width only in the last panel.
  int64_t columns;

  // The increments from one tile to the next.
  int64_t row_step;
  int64_t column_step;

  // Memory is prefetched while the tiles are computed, as streams that lie `stream_bytes` apart and
  // each advance by `fetch_step` bytes for every four steps along K.
  const char* fetch;
  int64_t fetch_step;
  int64_t stream_bytes;
};

// `columns` is a multiple of kWidth.
HWY_INLINE void Advance(TileRun& run, int64_t rows, int64_t columns) {
  run.rows += rows;
  asm(""
      : "+m"(run.rows));  // Stops GCC from vectorizing this update and the next, which is slower.
  run.b += (columns >> std::countr_zero(uint64_t{kWidth})) * run.panel_stride;
  run.c += rows * run.c_stride + columns;
  Epilogue& epilogue = run.epilogue;
  if (epilogue.bias != nullptr) epilogue.bias += columns;
  if (epilogue.residual != nullptr) epilogue.residual += rows * epilogue.residual_stride + columns;
}

// Memory serves several streams faster than one. A tall tile has few loads to spare for prefetches.
constexpr int Streams(int64_t rows) { return rows < kMaxRows ? 4 : 2; }

// A wider panel uses up more cache lines in each step.
constexpr int kLinesPerStep = CeilDiv(kWidth * sizeof(float), kAlignment);

template <int kRows, int kVectors, typename Function>
HWY_INLINE void ForEach(V (&sums)[kRows][kVectors], Function function) {
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) function(sums[r][v], r, v);
  }
}

constexpr float kZeros[4 * kWidth] = {};

template <int kVectors>
HWY_INLINE bool IsWhole(const TileRun& run) {
  return kVectors > 2 || run.columns >= kVectors * kLanes;
}

template <int kVectors>
HWY_INLINE bool StartsFromBias(const TileRun& run) {
  return run.epilogue.bias != nullptr && run.epilogue.alpha == 1 && IsWhole<kVectors>(run);
}

template <int kRows, int kVectors>
HWY_INLINE void Finish(V (&sums)[kRows][kVectors], const TileRun& run) {
  const D d;
  const Epilogue& epilogue = run.epilogue;
  if (epilogue.alpha != 1) {
    const V alpha = hn::Set(d, epilogue.alpha);
    const float* bias = epilogue.bias != nullptr ? epilogue.bias : kZeros;
    ForEach(sums, [&](V& sum, int, int v)
                      HWY_ATTR { sum = hn::MulAdd(sum, alpha, hn::LoadU(d, bias + v * kLanes)); });
  }
  if (epilogue.residual != nullptr) {
    ForEach(sums, [&](V& sum, int r, int v) HWY_ATTR {
      sum =
          hn::Add(sum, hn::LoadU(d, epilogue.residual + r * epilogue.residual_stride + v * kLanes));
    });
  }
  if (epilogue.activation.is_clamp()) {
    const V low = hn::Set(d, run.low);
    ForEach(sums, [&](V& sum, int, int) HWY_ATTR { sum = AtLeast(sum, low); });
    if (epilogue.activation.kind == ActivationKind::kClip) {
      const V high = hn::Set(d, run.high);
      ForEach(sums, [&](V& sum, int, int) HWY_ATTR { sum = AtMost(sum, high); });
    }
  }
  ForEach(sums, [d, c = run.c, stride = run.c_stride](V& sum, int r, int v)
                    HWY_ATTR { hn::StoreU(sum, d, c + r * stride + v * kLanes); });
}

// Like Finish, for a tile with fewer columns than its vectors hold. `sums` is [rows, kWidth].
HWY_NOINLINE void FinishNarrow(const float* sums, int rows, const TileRun& run) {
  const D d;
  const Epilogue& epilogue = run.epilogue;
  const V alpha = hn::Set(d, epilogue.alpha);
  const V low = hn::Set(d, run.low);
  const V high = hn::Set(d, run.high);
  for (int64_t i = 0; i < run.columns; i += kLanes) {
    const size_t count = std::min(kLanes, run.columns - i);
    const V bias = epilogue.bias ? hn::LoadN(d, epilogue.bias + i, count) : hn::Zero(d);
    for (int r = 0; r < rows; ++r) {
      V sum = hn::MulAdd(hn::Load(d, sums + r * kWidth + i), alpha, bias);
      if (epilogue.residual != nullptr) {
        sum =
            hn::Add(sum, hn::LoadN(d, epilogue.residual + r * epilogue.residual_stride + i, count));
      }
      sum = Between(sum, low, high);
      float* to = run.c + r * run.c_stride + i;
      if constexpr (HWY_TARGET <= HWY_AVX3) {
        hn::StoreN(sum, d, to, count);
        continue;
      }
      // Before AVX-512, masked stores are very slow on some processors.
      HWY_ALIGN float lanes[kLanes];
      hn::StoreU(sum, d, count == kLanes ? to : lanes);
      ONNXD_UNROLLED for (size_t lane = 0; lane + 1 < kLanes; ++lane) {
        if (count == kLanes || lane == count) break;
        to[lane] = lanes[lane];
      }
    }
  }
}

template <int kRows, int kVectors>
HWY_INLINE void Accumulate(V (&sums)[kRows][kVectors], const char* const (&rows)[kRows], int64_t at,
                           const float* b, int64_t panel_stride) {
  const D d;
  V weights[kVectors];
  ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
    const float* from = b + v / 2 * panel_stride + v % 2 * kLanes;
    weights[v] = hn::LoadU(d, from);
    if (kVectors > 2 && (v % 2 == 0 || kLinesPerStep > 1)) __builtin_prefetch(from + 256);
  }
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const V a = hn::Set(d, *reinterpret_cast<const float*>(rows[r] + at));
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
#if HWY_TARGET <= HWY_AVX2
      // Inline assembly, because GCC moves accumulators between registers when it may choose among
      // the three FMA forms.
      asm volatile("vfmadd231ps %2, %1, %0"
                   : "+v"(sums[r][v].raw)
                   : "v"(a.raw), "v"(weights[v].raw));
#else
      sums[r][v] = hn::MulAdd(a, weights[v], sums[r][v]);
#endif
    }
  }
}

// The hardware prefetcher misses rows that advance side by side.
template <int kRows>
HWY_INLINE void PrefetchTileBelow(const float* tile, int64_t stride) {
  ONNXD_UNROLLED for (int r = kRows; r < 2 * kRows; ++r) __builtin_prefetch(tile + r * stride);
}

// The micro-kernel. A tile is kRows by kVectors, which is half a panel, one, or several.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyTiles(TileRun& run, int64_t tiles) {
  const D d;
  for (; tiles > 0; --tiles) {
    // A compiler barrier: no field of `run` is worth a register or a copy on the stack.
    asm volatile("" ::: "memory");
    if constexpr (kVectors == 2) {
      if (run.epilogue.residual != nullptr) {
        PrefetchTileBelow<kRows>(run.epilogue.residual, run.epilogue.residual_stride);
      } else if (run.prefetches_c) {
        PrefetchTileBelow<kRows>(run.c, run.c_stride);
      }
    }
    V sums[kRows][kVectors];
    const float* start = StartsFromBias<kVectors>(run) ? run.epilogue.bias : kZeros;
    ForEach(sums, [&](V& sum, int r, int v)
                      HWY_ATTR { sum = r == 0 ? hn::LoadU(d, start + v * kLanes) : sums[0][v]; });
    // Counting in bytes spares the loop an instruction.
    constexpr int64_t kFloat = sizeof(float);
    const char* rows[kRows];
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] =
        reinterpret_cast<const char*>(run.rows[r]);
    const float* b = run.b;
    const char* fetch = run.fetch;
    const int64_t* segment = run.segments;
    do {
      int64_t k = *segment * kFloat;
      const int64_t end = k + run.segment_length * kFloat;
      for (; k < end - 3 * kFloat; k += 4 * kFloat, b += 4 * kWidth) {
        if constexpr (kVectors == 2) {
          constexpr int kStreams = Streams(kRows);
          ONNXD_UNROLLED for (int i = 0; i < kStreams; ++i) {
            ONNXD_UNROLLED for (int line = 0; line < kLinesPerStep; ++line) {
              __builtin_prefetch(fetch + i * run.stream_bytes + line * kAlignment, 0, 2);
            }
          }
          fetch += run.fetch_step;
        }
        ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
          Accumulate(sums, rows, k + i * kFloat, b + i * kWidth, run.panel_stride);
        }
        // Otherwise GCC recomputes the final values of these variables after the loop.
        asm("" : "+r"(k), "+r"(b), "+r"(fetch));
      }
      ONNXD_ROLLED for (; k < end; k += kFloat, b += kWidth) {
        Accumulate(sums, rows, k, b, run.panel_stride);
        asm("" : "+r"(k), "+r"(b));
      }
    } while (++segment != run.segments_end);
    run.fetch = fetch;
    asm volatile("" ::: "memory");

    if (IsWhole<kVectors>(run)) {
      Finish(sums, run);
    } else if constexpr (kVectors <= 2) {
      HWY_ALIGN float spilled[kRows * kWidth];
      ForEach(sums, [&](V& sum, int r, int v)
                        HWY_ATTR { hn::Store(sum, d, spilled + r * kWidth + v * kLanes); });
      FinishNarrow(spilled, kRows, run);
    }
    Advance(run, run.row_step, run.column_step);
  }
}

using TileKernel = void (*)(TileRun&, int64_t);

template <int kVectors, int... kIndex>
constexpr std::array<TileKernel, kMaxRows> KernelsOf(std::integer_sequence<int, kIndex...>) {
  return {MultiplyTiles<kIndex + 1, kVectors>...};
}

constexpr auto kWholeKernels = KernelsOf<2>(std::make_integer_sequence<int, kMaxRows>());
constexpr auto kHalfKernels = KernelsOf<1>(std::make_integer_sequence<int, kMaxRows>());

TileKernel KernelFor(int64_t rows, int64_t columns) {
  return (columns <= kLanes ? kHalfKernels : kWholeKernels)[rows - 1];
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

void SweepActivation(const GemmArgs& args, int64_t row, int64_t rows) {
  if (!args.epilogue.activation.needs_sweep()) return;
  ActivateRows(args.epilogue.activation, args.c + row * args.c_stride, rows, args.b.columns,
               args.c_stride);
}

void RunRowsOutermost(const GemmArgs& args, TileRun& run) {
  const RowTiles tiles(args.rows, kMaxRows);
  const int64_t panels = args.b.columns / kWidth;
  const int64_t rest = args.b.columns % kWidth;
  // The next rows are prefetched, if they are contiguous.
  const bool dense = args.row_offsets == nullptr && args.a_stride == args.b.k;
  const int64_t bytes = dense ? CeilDiv(kMaxRows * sizeof(float), std::max<int64_t>(panels, 1)) : 0;
  run.row_step = 0;
  run.column_step = kWidth;
  for (int64_t tile = 0, row = 0; tile < tiles.count; ++tile) {
    const int64_t rows = tiles.Rows(tile);
    PlanPrefetch(run, run.rows[0] + (dense ? 2 * kMaxRows * args.a_stride : 0), bytes, args.b.k,
                 rows, panels);
    run.columns = kWidth;
    if (panels > 0) kWholeKernels[rows - 1](run, panels);
    run.columns = rest;
    if (rest > 0) KernelFor(rows, rest)(run, 1);
    SweepActivation(args, row, rows);
    Advance(run, rows, -RoundUp(args.b.columns, kWidth));
    row += rows;
  }
}

void RunPanelsOutermost(const GemmArgs& args, TileRun& run) {
  const RowTiles tiles(args.rows, kMaxRows);
  int64_t column = 0;
  // One or two rows have too few accumulators to keep the FMA units busy, so they process several
  // panels at once.
  const auto take_panels = [&](int64_t panels, TileKernel kernel) {
    run.row_step = 0;
    run.column_step = panels * kWidth;
    const int64_t count = (args.b.columns - column) / (panels * kWidth);
    kernel(run, count);
    column += count * run.column_step;
  };
  if (args.rows == 1) take_panels(4, MultiplyTiles<1, 8>);
  if (args.rows <= 2) take_panels(2, args.rows == 1 ? MultiplyTiles<1, 4> : MultiplyTiles<2, 4>);
  const int64_t bytes = CeilDiv(kWidth * sizeof(float), tiles.count);
  run.column_step = 0;
  for (; column < args.b.columns; column += kWidth) {
    run.columns = std::min(kWidth, args.b.columns - column);
    const bool is_last = column + kWidth >= args.b.columns;
    const void* next = is_last && args.next_b != nullptr ? args.next_b : run.b + run.panel_stride;
    for (const auto& [rows, count] : {std::pair(tiles.least + 1, tiles.longer),
                                      std::pair(tiles.least, tiles.count - tiles.longer)}) {
      if (count == 0) continue;
      run.row_step = rows;
      next = PlanPrefetch(run, next, bytes, args.b.k, rows, count);
      KernelFor(rows, run.columns)(run, count);
    }
    Advance(run, -args.rows, kWidth);
  }
  SweepActivation(args, 0, args.rows);
}

void MultiplyBlockOnTarget(const GemmBlock& block) {
  const GemmArgs& args = block.args;
  const float* rows[kMaxBlockRows];
  for (int64_t r = 0; r < args.rows; ++r) {
    rows[r] = args.a + (args.row_offsets ? args.row_offsets[r] : r * args.a_stride);
  }
  TileRun run = {.segments = args.segments.data(),
                 .segments_end = args.segments.data() + args.segments.size(),
                 .segment_length = args.b.k / std::ssize(args.segments),
                 .panel_stride = args.b.panel_stride,
                 .c_stride = args.c_stride,
                 .epilogue = args.epilogue,
                 .low = args.epilogue.activation.low(),
                 .high = args.epilogue.activation.high(),
                 .prefetches_c = args.b.k <= 32 && args.rows > kMaxBlockRows * 3 / 4,
                 .rows = rows,
                 .b = args.b.data,
                 .c = args.c};
  (block.rows_outermost ? RunRowsOutermost : RunPanelsOutermost)(args, run);
}

// Packs four columns that are each contiguous in memory.
HWY_INLINE void PackFourColumns(const float* from, int64_t stride, int64_t k_count, float* to) {
  int64_t k = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<float> d;
  for (; k + 4 <= k_count; k += 4) {
    const auto c0 = hn::LoadU(d, from + k), c1 = hn::LoadU(d, from + stride + k);
    const auto c2 = hn::LoadU(d, from + 2 * stride + k), c3 = hn::LoadU(d, from + 3 * stride + k);
    const auto low02 = hn::InterleaveLower(d, c0, c2), high02 = hn::InterleaveUpper(d, c0, c2);
    const auto low13 = hn::InterleaveLower(d, c1, c3), high13 = hn::InterleaveUpper(d, c1, c3);
    hn::StoreU(hn::InterleaveLower(d, low02, low13), d, to + k * kWidth);
    hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, to + (k + 1) * kWidth);
    hn::StoreU(hn::InterleaveLower(d, high02, high13), d, to + (k + 2) * kWidth);
    hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, to + (k + 3) * kWidth);
  }
#endif
  for (; k < k_count; ++k) {
    for (int n = 0; n < 4; ++n) to[k * kWidth + n] = from[n * stride + k];
  }
}

void PackPanelsOnTarget(const MatrixB& b, float* memory) {
  const D d;
  // A slice of K at a time, so that both sides of the copy use whole cache lines.
  const int64_t slice = b.column_stride == 1 ? 16 : 256;
  for (int64_t first = 0; first < b.k; first += slice) {
    const int64_t k_count = std::min(slice, b.k - first);
    for (int64_t column = 0; column < b.columns; column += kWidth) {
      const int64_t columns = std::min(kWidth, b.columns - column);
      const float* from = b.data + first * b.k_stride + column * b.column_stride;
      float* to = memory + column * b.k + first * kWidth;
      if (b.column_stride == 1 && columns == kWidth) {
        for (int64_t k = 0; k < k_count; ++k, from += b.k_stride, to += kWidth) {
          hn::StoreU(hn::LoadU(d, from), d, to);
          hn::StoreU(hn::LoadU(d, from + kLanes), d, to + kLanes);
        }
        continue;
      }
      if (columns < kWidth) std::fill_n(to, k_count * kWidth, 0.0f);
      int64_t n = 0;
      for (; b.k_stride == 1 && n + 4 <= columns; n += 4) {
        PackFourColumns(from + n * b.column_stride, b.column_stride, k_count, to + n);
      }
      for (; n < columns; ++n) {
        for (int64_t k = 0; k < k_count; ++k) {
          to[k * kWidth + n] = from[k * b.k_stride + n * b.column_stride];
        }
      }
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(GetPanelWidth);
HWY_EXPORT(GetTileRows);
HWY_EXPORT(MultiplyBlockOnTarget);
HWY_EXPORT(PackPanelsOnTarget);

int64_t PanelWidth() { return HWY_DYNAMIC_DISPATCH(GetPanelWidth)(); }
int64_t TileRows() { return HWY_DYNAMIC_DISPATCH(GetTileRows)(); }
void MultiplyBlock(const GemmBlock& block) { HWY_DYNAMIC_DISPATCH(MultiplyBlockOnTarget)(block); }
void PackPanels(const MatrixB& b, float* memory) {
  HWY_DYNAMIC_DISPATCH(PackPanelsOnTarget)(b, memory);
}

}  // namespace onnxd::simd
#endif
