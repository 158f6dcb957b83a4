#include "engine/kernels/gemm_tile.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm_tile.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/activation-inl.h"
#include "engine/kernels/registers.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = hn::MaxLanes(D());
constexpr int64_t kWidth = 2 * kLanes;
// Twelve sums fill 16 registers. With 32 the limit is the row pointers, and 16 sums hide latency.
constexpr int kMaxRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 6;

int64_t GetPanelWidth() { return kWidth; }
int64_t GetTileRows() { return kMaxRows; }

// Some rows times a run of columns that starts with a panel.
struct Strip {
  int64_t row;
  int64_t column;
  int64_t columns;
  // Fetched while the strip is computed, `fetch_step` bytes further for each unit of depth.
  const char* fetch;
  int64_t fetch_step;
};

template <int kRows, int kVectors>
HWY_INLINE void Finish(V (&sums)[kRows][kVectors], const GemmArgs& args, int64_t row,
                       int64_t column) {
  const D d;
  const Epilogue& epilogue = args.epilogue;
  if (epilogue.alpha != 1) {
    const V alpha = hn::Set(d, epilogue.alpha);
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      ONNXD_UNROLLED for (V& sum : sums[r]) sum = hn::Mul(sum, alpha);
    }
  }
  if (epilogue.bias != nullptr) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const V bias = hn::LoadU(d, epilogue.bias + column + v * kLanes);
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] = hn::Add(sums[r][v], bias);
    }
  }
  if (epilogue.residual != nullptr) {
    const float* residual = epilogue.residual + row * epilogue.residual_stride + column;
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r, residual += epilogue.residual_stride) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::Add(sums[r][v], hn::LoadU(d, residual + v * kLanes));
      }
    }
  }
  if (epilogue.activation.is_clamp()) {
    const V low = hn::Set(d, epilogue.activation.low());
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      ONNXD_UNROLLED for (V& sum : sums[r]) sum = AtLeast(sum, low);
    }
    if (epilogue.activation.kind == ActivationKind::kClip) {
      const V high = hn::Set(d, epilogue.activation.high());
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        ONNXD_UNROLLED for (V& sum : sums[r]) sum = AtMost(sum, high);
      }
    }
  }
  const int64_t stride = args.c_stride;
  float* c = args.c + row * stride + column;
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r, c += stride) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[r][v], d, c + v * kLanes);
  }
}

// Finish, for a tile with fewer columns than its vectors hold. `sums` is [rows, kWidth].
HWY_NOINLINE void FinishNarrow(const float* sums, int rows, int64_t columns, const GemmArgs& args,
                               int64_t row, int64_t column) {
  const D d;
  const Epilogue& epilogue = args.epilogue;
  const V alpha = hn::Set(d, epilogue.alpha);
  const V low = hn::Set(d, epilogue.activation.low());
  const V high = hn::Set(d, epilogue.activation.high());
  for (int64_t i = 0; i < columns; i += kLanes) {
    const size_t count = std::min(kLanes, columns - i);
    const int64_t at = column + i;
    const V bias = epilogue.bias ? hn::LoadN(d, epilogue.bias + at, count) : hn::Zero(d);
    for (int r = 0; r < rows; ++r) {
      V sum = hn::Add(hn::Mul(hn::Load(d, sums + r * kWidth + i), alpha), bias);
      if (epilogue.residual != nullptr) {
        const float* residual = epilogue.residual + (row + r) * epilogue.residual_stride + at;
        sum = hn::Add(sum, hn::LoadN(d, residual, count));
      }
      hn::StoreN(Between(sum, low, high), d, args.c + (row + r) * args.c_stride + at, count);
    }
  }
}

template <int kRows, int kVectors>
HWY_INLINE void Accumulate(V (&sums)[kRows][kVectors], const float* const (&rows)[kRows], int64_t k,
                           const float* b, int64_t panel_stride) {
  const D d;
  V weights[kVectors];
  ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
    weights[v] = hn::LoadU(d, b + v / 2 * panel_stride + v % 2 * kLanes);
    if (kVectors > 2 && v % 2 == 0) __builtin_prefetch(b + v / 2 * panel_stride + 256);
  }
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const V a = hn::Set(d, rows[r][k]);
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::MulAdd(a, weights[v], sums[r][v]);
      ONNXD_KEEP_IN_REGISTER(sums[r][v]);
    }
  }
}

// The hardware does not foresee rows that advance side by side.
template <int kRows>
HWY_INLINE void FetchTileBelow(const GemmArgs& args, int64_t row, int64_t column) {
  const auto fetch = [&](const float* matrix, int64_t stride) {
    const float* at = matrix + (row + kRows) * stride + column;
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r, at += stride) __builtin_prefetch(at);
  };
  fetch(args.c, args.c_stride);
  const Epilogue& epilogue = args.epilogue;
  if (epilogue.residual != nullptr && epilogue.residual != args.c) {
    fetch(epilogue.residual, epilogue.residual_stride);
  }
}

// The micro-kernel. A tile is kRows by kVectors, which is half a panel, one, or several.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyStrip(const GemmArgs& args, const Strip& strip) {
  const D d;
  constexpr int64_t kColumns = kVectors * kLanes;
  const float* rows[kRows];
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    const int64_t row = strip.row + r;
    rows[r] = args.a + (args.row_offsets ? args.row_offsets[row] : row * args.a_stride);
  }
  const int64_t length = args.segments.size() == 1
                             ? args.b.depth
                             : args.b.depth / static_cast<int64_t>(args.segments.size());
  const int64_t panel_stride = args.b.panel_stride;
  // Memory serves several streams faster than one. A tall tile has few loads to spare for them.
  constexpr int kStreams = kRows < kMaxRows ? 4 : 2;
  const int64_t fetch_step = strip.fetch_step * (4 / kStreams);
  const int64_t stream_length =
      fetch_step * args.b.depth / 4 * ((strip.columns + kWidth - 1) / kWidth);
  const char* fetch = strip.fetch;
  const int64_t end = strip.column + strip.columns;
  for (int64_t column = strip.column; column < end; column += kColumns) {
    V sums[kRows][kVectors];
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      ONNXD_UNROLLED for (V& sum : sums[r]) sum = hn::Zero(d);
    }
    if constexpr (kVectors == 2) FetchTileBelow<kRows>(args, strip.row, column);
    const float* b = args.b.data + column / kWidth * panel_stride;
    for (int64_t k : args.segments) {
      const int64_t last = k + length;
      for (; k + 4 <= last; k += 4, b += 4 * kWidth) {
        if constexpr (kVectors == 2) {
          ONNXD_UNROLLED for (int i = 0; i < kStreams; ++i) {
            __builtin_prefetch(fetch + i * stream_length, 0, 2);
          }
          fetch += fetch_step;
        }
        ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
          Accumulate(sums, rows, k + i, b + i * kWidth, panel_stride);
        }
      }
      ONNXD_ROLLED for (; k < last; ++k, b += kWidth) {
        Accumulate(sums, rows, k, b, panel_stride);
      }
    }
    if (kVectors > 2 || column + kColumns <= end) {
      Finish(sums, args, strip.row, column);
    } else if constexpr (kVectors <= 2) {
      HWY_ALIGN float spilled[kRows * kWidth];
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
          hn::Store(sums[r][v], d, spilled + r * kWidth + v * kLanes);
        }
      }
      FinishNarrow(spilled, kRows, end - column, args, strip.row, column);
    }
  }
}

using StripKernel = void (*)(const GemmArgs&, const Strip&);

template <int kVectors, int... kIndex>
constexpr std::array<StripKernel, kMaxRows> KernelsOf(std::integer_sequence<int, kIndex...>) {
  return {MultiplyStrip<kIndex + 1, kVectors>...};
}

HWY_INLINE void Multiply(const GemmArgs& args, int64_t rows, Strip strip) {
  static constexpr auto kWhole = KernelsOf<2>(std::make_integer_sequence<int, kMaxRows>());
  static constexpr auto kHalf = KernelsOf<1>(std::make_integer_sequence<int, kMaxRows>());
  const int64_t rest = strip.columns % kWidth;
  const int64_t half = rest <= kLanes ? rest : 0;
  strip.columns -= half;
  if (strip.columns > 0) kWhole[rows - 1](args, strip);
  if (half > 0) kHalf[rows - 1](args, {strip.row, strip.column + strip.columns, half});
}

HWY_INLINE void Sweep(const GemmArgs& args, int64_t row, int64_t rows, int64_t column,
                      int64_t columns) {
  if (!args.epilogue.activation.needs_sweep()) return;
  ActivateRows(args.epilogue.activation, args.c + row * args.c_stride + column, rows, columns,
               args.c_stride);
}

// Rows are shared out evenly, since a tile of one or two rows takes as long as one of four.
struct RowTiles {
  explicit RowTiles(int64_t rows)
      : count(CeilDiv(rows, kMaxRows)), least(rows / count), longer(rows % count) {}
  int64_t rows(int64_t tile) const { return least + (tile < longer ? 1 : 0); }

  int64_t count;
  int64_t least;
  int64_t longer;
};

void MultiplyBlockOnTarget(const GemmBlock& block) {
  const GemmArgs& args = block.args;
  const int64_t columns = args.b.columns;
  const RowTiles tiles(args.rows);
  if (block.rows_outermost) {
    // Here it is the rows to come that are fetched, if they are one run of memory.
    const bool dense = args.row_offsets == nullptr && args.a_stride == args.b.depth;
    const int64_t panels = std::max<int64_t>((columns + kLanes - 1) / kWidth, 1);
    const int64_t fetch_step = dense ? CeilDiv(kMaxRows * sizeof(float), panels) : 0;
    for (int64_t tile = 0, row = 0; tile < tiles.count; row += tiles.rows(tile++)) {
      const float* next = args.a + (dense ? (row + 2 * kMaxRows) * args.a_stride : 0);
      Multiply(args, tiles.rows(tile),
               {row, 0, columns, reinterpret_cast<const char*>(next), fetch_step});
      Sweep(args, row, tiles.rows(tile), 0, columns);
    }
    return;
  }

  // One or two rows have too few sums to keep the multipliers busy, so they take several panels.
  int64_t column = 0;
  if (args.rows <= 2) {
    const int64_t wide = (args.rows == 1 ? 4 : 2) * kWidth;
    column = columns / wide * wide;
    (args.rows == 1 ? MultiplyStrip<1, 8> : MultiplyStrip<2, 4>)(args, {0, 0, column});
  }
  const int64_t fetch_step = CeilDiv(kWidth * sizeof(float), tiles.count);
  for (; column < columns; column += kWidth) {
    const float* next = args.b.data + (column / kWidth + 1) * args.b.panel_stride;
    Strip strip = {0, column, std::min(kWidth, columns - column),
                   reinterpret_cast<const char*>(next), fetch_step};
    for (int64_t tile = 0; tile < tiles.count; strip.row += tiles.rows(tile++)) {
      Multiply(args, tiles.rows(tile), strip);
      strip.fetch += fetch_step * args.b.depth;
    }
  }
  Sweep(args, 0, args.rows, 0, columns);
}

// Packs four columns whose depth is contiguous.
HWY_INLINE void PackFourColumns(const float* from, int64_t stride, int64_t depth, float* to) {
  int64_t k = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<float> d;
  for (; k + 4 <= depth; k += 4) {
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
  for (; k < depth; ++k) {
    for (int n = 0; n < 4; ++n) to[k * kWidth + n] = from[n * stride + k];
  }
}

void PackPanelsOnTarget(const MatrixB& b, float* memory) {
  const D d;
  // A slice of the depth at a time, so that both sides of the copy use whole cache lines.
  const int64_t slice = b.column_stride == 1 ? 16 : 256;
  for (int64_t first = 0; first < b.depth; first += slice) {
    const int64_t depth = std::min(slice, b.depth - first);
    for (int64_t column = 0; column < b.columns; column += kWidth) {
      const int64_t columns = std::min(kWidth, b.columns - column);
      const float* from = b.data + first * b.depth_stride + column * b.column_stride;
      float* to = memory + column * b.depth + first * kWidth;
      if (b.column_stride == 1 && columns == kWidth) {
        for (int64_t k = 0; k < depth; ++k, from += b.depth_stride, to += kWidth) {
          hn::StoreU(hn::LoadU(d, from), d, to);
          hn::StoreU(hn::LoadU(d, from + kLanes), d, to + kLanes);
        }
        continue;
      }
      if (columns < kWidth) std::fill_n(to, depth * kWidth, 0.0f);
      int64_t n = 0;
      for (; b.depth_stride == 1 && n + 4 <= columns; n += 4) {
        PackFourColumns(from + n * b.column_stride, b.column_stride, depth, to + n);
      }
      for (; n < columns; ++n) {
        for (int64_t k = 0; k < depth; ++k) {
          to[k * kWidth + n] = from[k * b.depth_stride + n * b.column_stride];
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
