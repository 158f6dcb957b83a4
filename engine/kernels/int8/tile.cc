#include "engine/kernels/int8/tile.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/tile.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

struct PanelData {
  const int8_t* weights;
  const uint32_t* quad_rows;
  const uint32_t* fours_end;
  const uint32_t* pairs_end;
  const uint32_t* singles_end;
  // Each step of a tile prefetches a little of the next panel.
  const int8_t* ahead;
  int64_t ahead_step;
};

// One row of a tile. Rows are separate variables, since GCC leaves an array of them in memory.
struct TileRow {
  explicit TileRow(const uint8_t* start) : a(start) {
    asm("" : "+r"(a));  // Keeps each row's address in a register of its own.
  }

  template <int kQuads>
  HWY_INLINE void Add(const int8_t* weights, size_t first_row, size_t second_row) {
    const auto product = [](Bytes x, const int8_t* from) HWY_ATTR {
      return hn::SatWidenMulPairwiseAdd(kShorts, x, hn::Load(kWeights, from));
    };
    // The accumulators, the vector of ones and four weight vectors leave too few of the 16
    // registers, so GCC would spill an accumulator. Reloading one weight vector for each row costs
    // far less.
    const int8_t* last = weights + 3 * kVectorBytes;
    if constexpr (HWY_TARGET >= HWY_AVX2 && HWY_ARCH_X86) asm volatile("" : "+r"(last));
    const Bytes first = Broadcast4Bytes(a + first_row);
    Shorts left_part = product(first, weights);
    Shorts right_part = product(first, weights + kVectorBytes);
    if constexpr (kQuads == 2) {
      const Bytes second = Broadcast4Bytes(a + second_row);
      left_part = hn::Add(left_part, product(second, weights + 2 * kVectorBytes));
      right_part = hn::Add(right_part, product(second, last));
    }
    left = Accumulate(left, AddPairs(left_part));
    right = Accumulate(right, AddPairs(right_part));
  }

  // Left to itself, GCC computes all rows' products first and runs out of registers.
  static HWY_INLINE Ints Accumulate(Ints sums, Ints part) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    auto raw = sums.raw;
    asm("vpaddd %1, %0, %0" : "+v"(raw) : "v"(part.raw));
    return Ints{raw};
#else
    return hn::Add(sums, part);
#endif
  }

  HWY_INLINE void Store(int32_t* out) const {
    hn::Store(left, kInts, out);
    hn::Store(right, kInts, out + kLanes);
  }

  const uint8_t* a;
  Ints left = hn::Zero(kInts);
  Ints right = hn::Zero(kInts);
};

template <int kQuads, typename... Rows>
HWY_INLINE void AddQuads(const uint32_t* end, PanelData& panel, Rows&... rows) {
  while (panel.quad_rows != end) {
    (rows.template Add<kQuads>(panel.weights, panel.quad_rows[0], panel.quad_rows[kQuads - 1]),
     ...);
    hwy::Prefetch(panel.ahead);
    panel.ahead += panel.ahead_step;
    panel.weights += kQuads * kQuadBytes;
    panel.quad_rows += kQuads;
  }
}

// The registers hold the 16-bit sums of one group of four quads, and the 32-bit sums at `out` stay
// in memory.
template <int kRows>
HWY_INLINE void AddFours(PanelData& panel, const uint8_t* const (&rows)[kRows], int32_t* out) {
  for (; panel.quad_rows != panel.fours_end;
       panel.quad_rows += 4, panel.weights += 4 * kQuadBytes) {
    Shorts sums[kRows][2];
    ONNXD_UNROLLED for (int quad = 0; quad < 4; ++quad) {
      const int8_t* from = panel.weights + quad * kQuadBytes;
      Weights weights[2] = {hn::Load(kWeights, from), hn::Load(kWeights, from + kVectorBytes)};
      const size_t at = panel.quad_rows[quad];
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Bytes x = Broadcast4Bytes(rows[r] + at);
        ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
          const Shorts product = hn::SatWidenMulPairwiseAdd(kShorts, x, weights[v]);
          sums[r][v] = quad == 0 ? product : hn::Add(sums[r][v], product);
          ONNXD_KEEP_IN_REGISTER(sums[r][v]);
        }
      }
    }
    // Otherwise GCC reads the sums at the start, and keeps them on the stack.
    asm volatile("" : "+r"(out));
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
        int32_t* sum = out + r * kStrip + v * kLanes;
        hn::Store(hn::Add(AddPairs(sums[r][v]), hn::Load(kInts, sum)), kInts, sum);
      }
    }
    hwy::Prefetch(panel.ahead);
    hwy::Prefetch(panel.ahead + panel.ahead_step);
    panel.ahead += 2 * panel.ahead_step;
  }
}

// Returns the address at which to continue prefetching.
template <typename... Rows>
HWY_INLINE const int8_t* MultiplyTile(PanelData panel, int32_t* out, Rows... rows) {
  PanelData fours = panel;
  panel.weights += (panel.fours_end - panel.quad_rows) * kQuadBytes;
  panel.quad_rows = panel.fours_end;
  AddQuads<2>(panel.pairs_end, panel, rows...);
  AddQuads<1>(panel.singles_end, panel, rows...);
  int32_t* next = out;
  (rows.Store(std::exchange(next, next + kStrip)), ...);
  fours.ahead = panel.ahead;
  AddFours(fours, {rows.a...}, out);
  return fours.ahead;
}

HWY_NOINLINE void MultiplyPanel(const Int8Block& block, int64_t column, int32_t* sums) {
  const PackedInt8& b = *block.args.b;
  const PackedInt8::Panel& run = b.panels[column / kPanelWidth];
  const int8_t* weights = b.weights.data<int8_t>() + run.first * kQuadBytes;
  const uint32_t* quad_rows = b.quad_rows.data<uint32_t>() + run.first;
  const int64_t quads = run.quads();
  const auto tiles = static_cast<uint32_t>(CeilDiv(block.rows, kInt8TileRows));
  PanelData panel = {weights,
                     quad_rows,
                     quad_rows + 4 * run.fours,
                     quad_rows + quads - run.singles,
                     quad_rows + quads,
                     weights + quads * kQuadBytes,
                     uint32_t{2 * kQuadBytes} / tiles};
  const int64_t stride = block.a_stride;
  const uint8_t* a = block.a;
  int64_t left = block.rows;
  static_assert(kInt8TileRows == 4);
  for (; left >= 4; left -= 4, a += 4 * stride, sums += 4 * kStrip) {
    panel.ahead = MultiplyTile(panel, sums, TileRow(a), TileRow(a + stride),
                               TileRow(a + 2 * stride), TileRow(a + 3 * stride));
  }
  if (left >= 2) panel.ahead = MultiplyTile(panel, sums, TileRow(a), TileRow(a + stride));
  if (left % 2 == 1)
    MultiplyTile(panel, sums + (left - 1) * kStrip, TileRow(a + (left - 1) * stride));
}

void MultiplyHighBits(const Int8Block& block, int64_t column, int32_t* sums) {
  const PackedInt8& b = *block.args.b;
  const int64_t first = b.panels[column / kPanelWidth].first;
  const int8_t* panel = b.weights.data<int8_t>() + first * kQuadBytes;
  const uint32_t* places = b.quad_places.data<uint32_t>() + first;
  for (const HighBits& bits : block.high_bits) {
    int32_t* out = sums + bits.row * kStrip;
    TileRow row(bits.bytes);
    row.left = hn::Load(kInts, out);
    row.right = hn::Load(kInts, out + kLanes);
    row.Add<1>(panel + places[bits.quad] * kQuadBytes, 0, 0);
    row.Store(out);
  }
}

int64_t SplitRows(const Int8Block& block, int64_t width, uint8_t flip, uint8_t* to,
                  int64_t to_stride, HighBits* found) {
  const Bytes flips = hn::Set(kBytes, flip);
  const Bytes top = hn::Set(kBytes, 0x80);
  HighBits* next = found;
  for (int64_t r = 0, rows = block.rows; r < rows; ++r, to += to_stride) {
    const uint8_t* from = block.a + r * block.a_stride;
    for (int64_t k = 0; k < width; k += kVectorBytes) {
      const Bytes x = hn::Xor(flips, k + kVectorBytes <= width
                                         ? hn::LoadU(kBytes, from + k)
                                         : hn::LoadNOr(flips, kBytes, from + k, width - k));
      hn::StoreU(hn::AndNot(top, x), kBytes, to + k);
      const Bytes high = hn::And(top, x);
      uint64_t quads = hn::BitsFromMask(kInts, hn::Ne(hn::BitCast(kInts, high), hn::Zero(kInts)));
      if (HWY_LIKELY(quads == 0)) continue;
      HWY_ALIGN uint8_t bytes[kVectorBytes];
      hn::Store(high, kBytes, bytes);
      for (; quads != 0; quads &= quads - 1, ++next) {
        const int lane = std::countr_zero(quads);
        std::memcpy(next->bytes, bytes + 4 * lane, 4);
        next->row = r;
        next->quad = k / 4 + lane;
      }
    }
  }
  return next - found;
}

void WidenRowsOnTarget(const Int8Block& block, int16_t* to, int64_t to_stride) {
  const int64_t width = block.args.b->k;
  const uint8_t* from = block.a;
  for (int64_t r = block.rows; r > 0; --r, from += block.a_stride, to += to_stride) {
    const auto widen = [&](auto d, int64_t k) HWY_ATTR {
      hn::StoreU(hn::PromoteTo(d, hn::LoadU(hn::Rebind<uint8_t, decltype(d)>(), from + k)), d,
                 to + k);
    };
    int64_t k = 0;
    for (; k + 2 * kLanes <= width; k += 2 * kLanes) widen(kShorts, k);
    for (; k < width; k += 4) widen(hn::FixedTag<int16_t, 4>(), k);
  }
}

// Returns true if the results are already in C.
bool MultiplyStrip(const Int8Block& block, int64_t column, int64_t count, int32_t* sums) {
  const PackedInt8& b = *block.args.b;
  if (b.method != Int8Method::kPairs || b.widened) return MultiplyDots(block, column, count, sums);
  for (int64_t n = 0; n < count; n += kPanelWidth) {
    (b.depthwise ? MultiplyDepthwisePanel : MultiplyPanel)(block, column + n, sums + n);
    if (!block.high_bits.empty()) MultiplyHighBits(block, column + n, sums + n);
  }
  return false;
}

void MultiplyInt8Block(const Int8Block& block) {
  const Int8GemmArgs& args = block.args;
  HWY_ALIGN int32_t sums[kInt8MaxBlockRows * kStrip];
  int32_t row_sums[kInt8MaxBlockRows];
  const bool needs_row_sums = block.terms.b_zeros != nullptr && !args.b->depthwise;
  for (int64_t r = 0; needs_row_sums && r < block.rows; ++r) {
    const uint8_t* row = block.a + r * block.a_stride;
    row_sums[r] = static_cast<int32_t>(std::accumulate(row, row + args.b->k, uint32_t{0}));
  }
  for (const HighBits& bits : needs_row_sums ? block.high_bits : block.high_bits.first(0)) {
    row_sums[bits.row] += std::accumulate(bits.bytes, bits.bytes + 4, uint32_t{0});
  }
  const int64_t end = block.first_column + block.columns;
  for (int64_t column = block.first_column; column < end; column += kStrip) {
    const int64_t count = std::min(kStrip, end - column);
    PrefetchStrip(block, column);
    if (MultiplyStrip(block, column, count, sums)) continue;
    for (int64_t r = 0; needs_row_sums && r < block.rows; ++r) {
      for (int64_t n = 0; n < count; n += kLanes) {
        int32_t* sum = sums + r * kStrip + n;
        const Ints zeros = hn::Load(kInts, block.terms.b_zeros + column + n);
        hn::Store(hn::NegMulAdd(zeros, hn::Set(kInts, row_sums[r]), hn::Load(kInts, sum)), kInts,
                  sum);
      }
    }
    StoreStrip(block, column, count, sums);
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(SplitRows);
HWY_EXPORT(WidenRowsOnTarget);
HWY_EXPORT(MultiplyInt8Block);

int64_t SplitHighBits(const Int8Block& block, int64_t width, uint8_t flip, uint8_t* to,
                      int64_t to_stride, HighBits* found) {
  return HWY_DYNAMIC_DISPATCH(SplitRows)(block, width, flip, to, to_stride, found);
}

void WidenRows(const Int8Block& block, int16_t* to, int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(WidenRowsOnTarget)(block, to, to_stride);
}

void MultiplyInt8Block(const Int8Block& block) { HWY_DYNAMIC_DISPATCH(MultiplyInt8Block)(block); }

}  // namespace onnxd::simd
#endif
