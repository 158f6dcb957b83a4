// The dense GEMM's inner loop, for gemm_tile.cc alone. Include it after hwy/foreach_target.h.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "engine/kernels/gemm/gemm_tile.h"

#if defined(ONNXD_KERNELS_GEMM_MICRO_KERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_GEMM_MICRO_KERNEL_INL_H_
#undef ONNXD_KERNELS_GEMM_MICRO_KERNEL_INL_H_
#else
#define ONNXD_KERNELS_GEMM_MICRO_KERNEL_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::gemm {

// With 16 vector registers, 12 accumulators fill them. With 32, the row pointers are the limit, and
// 16 accumulators are enough to hide latency.
inline constexpr int kMaxRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 6;

// A sequence of tiles, down one panel or across one group of rows. Kernels read this struct from
// memory as they go, which leaves every register to the inner loop.
struct TileRun {
  explicit TileRun(const GemmArgs& args)
      : segments(args.segments.data()),
        segments_end(segments + args.segments.size()),
        segment_length(args.b.k / std::ssize(args.segments)),
        panel_stride(args.b.panel_stride),
        prefetches_c(args.b.k <= 32 && args.rows > kMaxBlockRows * 3 / 4),
        rows(all_rows),
        b(args.b.data),
        out(args) {
    for (int64_t r = 0; r < args.rows; ++r) all_rows[r] = RowOfA(args, r);
    const int64_t rest = args.b.columns % kWidth;
    if (rest == 0) return;
    const float* bias = args.epilogue.bias ? args.epilogue.bias + args.b.columns - rest : kZeros;
    for (int64_t i = 0; i < kWidth; i += kLanes) {
      const V some = i < rest ? hn::LoadN(D(), bias + i, rest - i) : hn::Zero(D());
      hn::StoreU(some, D(), last_bias + i);
    }
  }

  // Fields common to all tiles of a block.
  const int64_t* segments;
  const int64_t* segments_end;
  int64_t segment_length;
  int64_t panel_stride;
  // Whether to prefetch C: with a very small K, the kernel would wait for its own stores.
  bool prefetches_c;

  // The next tile.
  const float* const* rows;
  const float* b;
  TileOutput out;
  // Less than the tile's width only in the last panel.
  int64_t columns = 0;

  // The increments from one tile to the next.
  int64_t row_step = 0;
  int64_t column_step = 0;

  // Memory is prefetched while the tiles are computed, as streams that lie `stream_bytes` apart and
  // each advance by `fetch_step` bytes for every four steps along K.
  const char* fetch = nullptr;
  int64_t fetch_step = 0;
  int64_t stream_bytes = 0;

  // Where a kernel that keeps its upcast weights writes them, as float32 panels that lie
  // kMaxPanelFloats apart.
  float* upcast = nullptr;

  // The bias of a last panel that is not whole, padded with zeros.
  float last_bias[kWidth];
  const float* all_rows[kMaxBlockRows];
};

// `columns` is a multiple of kWidth.
HWY_INLINE void Advance(TileRun& run, int64_t rows, int64_t columns) {
  // The barriers stop GCC from vectorizing neighbouring updates, which is slower.
  run.rows += rows;
  asm("" : "+m"(run.rows));
  run.b += (columns >> std::countr_zero(uint64_t{kWidth})) * run.panel_stride;
  asm("" : "+m"(run.b));
  run.out.Advance(rows, columns);
}

// Memory serves several streams faster than one. A tall tile has few loads to spare for prefetches.
constexpr int Streams(int64_t rows) { return rows < kMaxRows ? 4 : 2; }

// The cache lines in one row of a panel.
constexpr int RowLines(WeightType type) {
  return CeilDiv(RowFloats(type) * sizeof(float), kAlignment);
}

template <int kVectors>
HWY_INLINE bool IsWhole(const TileRun& run) {
  return kVectors > 2 || run.columns >= kVectors * kLanes;
}

// Like Finish, for a tile with fewer columns than its vectors hold. `sums` is [rows, kWidth].
inline HWY_NOINLINE void FinishNarrow(const float* sums, int rows, const TileRun& run) {
  const D d;
  const TileOutput& out = run.out;
  const Epilogue& epilogue = out.epilogue;
  const V alpha = hn::Set(d, epilogue.alpha);
  const V low = hn::Set(d, out.low);
  const V high = hn::Set(d, out.high);
  for (int64_t i = 0; i < run.columns; i += kLanes) {
    const size_t count = std::min(kLanes, run.columns - i);
    const V bias = hn::LoadU(d, (epilogue.alpha == 1 ? kZeros : run.last_bias) + i);
    for (int r = 0; r < rows; ++r) {
      V sum = hn::MulAdd(hn::Load(d, sums + r * kWidth + i), alpha, bias);
      if (epilogue.residual != nullptr) {
        sum =
            hn::Add(sum, hn::LoadN(d, epilogue.residual + r * epilogue.residual_stride + i, count));
      }
      sum = Between(sum, low, high);
      float* to = out.c + r * out.c_stride + i;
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

// Takes one step along K, which lies `step` steps past `at`, `b` and `kept`. With kKeeps, the
// upcast weights are also written to `kept`.
template <WeightType kType, bool kKeeps, int kRows, int kVectors>
HWY_INLINE void Accumulate(V (&sums)[kRows][kVectors], const char* const (&rows)[kRows], int64_t at,
                           const float* const* b, float* kept, int step) {
  const D d;
  V weights[RoundUp(kVectors, 2)];
  ONNXD_UNROLLED for (int v = 0; v < kVectors; v += 2) {
    const float* from = b[v / 2] + step * RowFloats(kType);
    LoadPanelRow<kType>(from, weights[v], weights[v + 1]);
    if constexpr (kVectors > 2 && kRows <= 2) {
      __builtin_prefetch(from + 256);
      if (RowLines(kType) > 1) __builtin_prefetch(from + 256 + kLanes);
    }
    if constexpr (kKeeps) {
      StorePanelRow<WeightType::kFloat32>(weights[v], weights[v + 1],
                                          kept + v / 2 * kMaxPanelFloats + step * kWidth);
    }
  }
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const V a = hn::Set(d, reinterpret_cast<const float*>(rows[r] + at)[step]);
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

// Moves the operands of Accumulate along K. GCC must not see how they change, or it derives them
// from one another and recomputes their final values after the loop.
template <WeightType kType, bool kKeeps, int kPanels>
HWY_INLINE void TakeSteps(int64_t steps, int64_t& at, const float* (&b)[kPanels], float*& kept) {
  at += steps * static_cast<int64_t>(sizeof(float));
  asm("" : "+r"(at));
  ONNXD_UNROLLED for (int p = 0; p < kPanels; ++p) {
    b[p] += steps * RowFloats(kType);
    asm("" : "+r"(b[p]));
  }
  if constexpr (kKeeps) kept += steps * kWidth;
}

// The hardware prefetcher misses rows that advance side by side.
template <int kRows, int kPanels>
HWY_INLINE void PrefetchTileBelow(const float* tile, int64_t stride) {
  ONNXD_UNROLLED for (int r = kRows; r < 2 * kRows; ++r) {
    ONNXD_UNROLLED for (int p = 0; p < kPanels; ++p)
        __builtin_prefetch(tile + r * stride + p * kWidth);
  }
}

// Prefetches for four steps along K, and returns the position for the next four.
template <WeightType kType, int kStreams>
HWY_INLINE const char* PrefetchStreams(const char* fetch, TileRun& run) {
  // Makes GCC reload the two strides. It would otherwise keep them in vector registers, and each
  // move from there takes the place of an FMA.
  asm volatile("" : "+m"(run.fetch_step), "+m"(run.stream_bytes));
  const char* stream = fetch;
  constexpr int kLines = RowLines(kType);
  ONNXD_UNROLLED for (int i = 0; i < kStreams; ++i, stream += run.stream_bytes) {
    ONNXD_UNROLLED for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(stream + line * kAlignment, 0, 2);
    }
  }
  fetch += run.fetch_step;
  asm("" : "+r"(fetch));
  return fetch;
}

// The micro-kernel. A tile is kRows by kVectors, which is half a panel, one, or several.
template <WeightType kType, int kRows, int kVectors, bool kKeeps = false,
          int kStreams = Streams(kRows)>
HWY_NOINLINE void MultiplyTiles(TileRun& run, int64_t tiles) {
  const D d;
  constexpr int kPanels = CeilDiv(kVectors, 2);
  constexpr bool kIsPair = kVectors == 4 && kRows > 2;
  for (; tiles > 0; --tiles) {
    // A compiler barrier: no field of `run` is worth a register or a copy on the stack.
    asm volatile("" ::: "memory");
    const TileOutput& out = run.out;
    if constexpr (kVectors == 2 || kIsPair) {
      if (out.epilogue.residual != nullptr) {
        PrefetchTileBelow<kRows, kPanels>(out.epilogue.residual, out.epilogue.residual_stride);
      } else if (run.prefetches_c) {
        PrefetchTileBelow<kRows, kPanels>(out.c, out.c_stride);
      }
    }
    V sums[kRows][kVectors];
    const float* start = kZeros;
    if (out.StartsFromBias()) start = IsWhole<kVectors>(run) ? out.epilogue.bias : run.last_bias;
    ForEach(sums, [&](V& sum, int r, int v)
                      HWY_ATTR { sum = r == 0 ? hn::LoadU(d, start + v * kLanes) : sums[0][v]; });
    // Counting in bytes spares the loop an instruction.
    constexpr int64_t kFloat = sizeof(float);
    const char* rows[kRows];
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] =
        reinterpret_cast<const char*>(run.rows[r]);
    const float* b[kPanels];
    ONNXD_UNROLLED for (int p = 0; p < kPanels; ++p) b[p] = run.b + p * run.panel_stride;
    float* kept = run.upcast;
    const char* fetch = run.fetch;
    const int64_t* segment = run.segments;
    do {
      int64_t k = *segment * kFloat;
      const int64_t end = k + run.segment_length * kFloat;
      while (k < end - 3 * kFloat) {
        if constexpr (kVectors == 2) fetch = PrefetchStreams<kType, kStreams>(fetch, run);
        if constexpr (kIsPair) fetch = PrefetchStreams<kType, 2>(fetch, run);
        ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
          Accumulate<kType, kKeeps>(sums, rows, k, b, kept, i);
        }
        TakeSteps<kType, kKeeps>(4, k, b, kept);
      }
      ONNXD_ROLLED while (k < end) {
        Accumulate<kType, kKeeps>(sums, rows, k, b, kept, 0);
        TakeSteps<kType, kKeeps>(1, k, b, kept);
      }
    } while (++segment != run.segments_end);
    run.fetch = fetch;
    asm volatile("" ::: "memory");

    if (IsWhole<kVectors>(run)) {
      Finish(sums, out);
    } else if constexpr (kVectors <= 2) {
      HWY_ALIGN float spilled[kRows * kWidth];
      ForEach(sums, [&](V& sum, int r, int v)
                        HWY_ATTR { hn::Store(sum, d, spilled + r * kWidth + v * kLanes); });
      FinishNarrow(spilled, kRows, run);
    }
    Advance(run, run.row_step, run.column_step);
  }
}

}  // namespace onnxd::simd::HWY_NAMESPACE::gemm
HWY_AFTER_NAMESPACE();

#endif
