// Block-quantized weights times float32 activations. A few rows dequantize the weights in
// registers. More rows dequantize them into scratch memory, for the dense GEMM.
#include <array>
#include <cstring>
#include <utility>

#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/nbits/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/nbits/float_tiles.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "engine/kernels/nbits/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace nbits;

// One block's scales and zero points, for the two vectors of a panel.
HWY_INLINE void LoadScalesAndZeros(const PackedNBits& b, const std::byte* block, V* scales,
                                   V* zeros) {
  LoadParameters(b.scale_type, block, scales[0], scales[1]);
  zeros[0] = zeros[1] = hn::Set(D(), static_cast<float>(b.default_zero()));
  if (b.has_zeros) LoadParameters(b.zero_type, block + b.zeros_offset, zeros[0], zeros[1]);
}

// Calls `use(k, v, weights)` for each vector v of kPanels neighbouring panels, and each k in
// [first, end) in order. `first` starts a block.
template <int kBits, int kPanels, typename Use>
HWY_INLINE void ForEachWeight(const PackedNBits& b, int64_t panel, int64_t first, int64_t end,
                              Use use) {
  constexpr int kCodes = 32 / kBits;
  const hn::RebindToSigned<D> ints;
  const int64_t panel_bytes = b.panel_bytes;
  // Panels that are read side by side prefetch the same places of the next ones.
  const int64_t distance = kPanels == 1 ? kPrefetchDistance : kPanels * panel_bytes;
  const std::byte* block = b.Panel(panel) + first / b.block_size * b.block_bytes;
  for (int64_t k = first; k < end; block += b.block_bytes) {
    V scales[2 * kPanels];
    V zeros[2 * kPanels];
    ONNXD_UNROLLED for (int p = 0; p < kPanels; ++p) {
      LoadScalesAndZeros(b, block + p * panel_bytes, scales + 2 * p, zeros + 2 * p);
      PrefetchAhead<kWordRowBytes>(block + p * panel_bytes, distance);
    }
    const std::byte* words = block + b.codes_offset;
    const auto step = [&](int code) HWY_ATTR __attribute__((always_inline)) {
      ONNXD_UNROLLED for (int v = 0; v < 2 * kPanels; ++v) {
        const auto* from = reinterpret_cast<const int32_t*>(words + v / 2 * panel_bytes);
        const auto shifted =
            hn::ShiftRightSame(hn::LoadU(ints, from + v % 2 * kLanes), code * kBits);
        const V codes = hn::ConvertTo(D(), hn::And(shifted, hn::Set(ints, (1 << kBits) - 1)));
        use(k + code, v, hn::Mul(hn::Sub(codes, zeros[v]), scales[v]));
      }
    };
    const int64_t block_end = std::min(end, k + b.block_size);
    for (; k + kCodes <= block_end; k += kCodes, words += kWordRowBytes) {
      ONNXD_UNROLLED for (int p = 0; p < kPanels; ++p) {
        PrefetchAhead<kWordRowBytes>(words + p * panel_bytes, distance);
      }
      ONNXD_UNROLLED for (int code = 0; code < kCodes; ++code) step(code);
    }
    ONNXD_ROLLED for (int code = 0; k + code < block_end; ++code) step(code);
    k = block_end;
  }
}

// Adds the terms in the dense GEMM's order: the first slice starts from the bias and is added to
// the residual, and the others start from zero and are added to C.
template <int kBits, int kRows, int kPanels>
HWY_NOINLINE void MultiplyTile(const NBitsArgs& args, int64_t row, int64_t panel) {
  constexpr int kVectors = 2 * kPanels;
  const PackedNBits& b = *args.b;
  const float* a[kRows];
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) a[r] = args.a + (row + r) * b.k;
  for (int64_t first = 0; first < b.k; first += kNBitsSlice) {
    V sums[kRows][kVectors];
    gemm::ForEach(sums, [&](V& sum, int r, int v) HWY_ATTR {
      const float* bias = first == 0 ? args.bias : nullptr;
      sum = r == 0 ? LoadColumns(bias, panel * kWidth + v * kLanes, b.columns) : sums[0][v];
    });
    const auto accumulate = [&](int64_t k, int v, V weights) HWY_ATTR
        __attribute__((always_inline)) {
          ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
            sums[r][v] = hn::MulAdd(hn::Set(D(), a[r][k]), weights, sums[r][v]);
            // Otherwise GCC dequantizes a whole word first, and runs out of registers.
            ONNXD_KEEP_IN_REGISTER(sums[r][v]);
          }
        };
    ForEachWeight<kBits, kPanels>(b, panel, first, std::min(b.k, first + kNBitsSlice), accumulate);
    HWY_ALIGN float tile[kRows][kVectors * kLanes];
    gemm::ForEach(
        sums, [&](V& sum, int r, int v) HWY_ATTR { hn::Store(sum, D(), &tile[r][v * kLanes]); });
    StoreTile(args, first == 0 ? args.residual : args.c, &tile[0][0], row, kRows, panel * kWidth,
              kVectors * kLanes);
  }
}

template <int kBits, int... kIndex>
void MultiplyFewRows(const NBitsBlock& block, std::integer_sequence<int, kIndex...>) {
  static constexpr std::array kTiles = {MultiplyTile<kBits, kIndex + 1, 1>...};
  int64_t panel = block.first_panel;
  // One row has too few sums in one panel to hide the latency of the FMA units.
  for (; block.rows == 1 && panel + 2 <= block.end_panel; panel += 2) {
    MultiplyTile<kBits, 1, 2>(block.args, block.first_row, panel);
  }
  const RowTiles tiles(block.rows, kTileRows);
  for (; panel < block.end_panel; ++panel) {
    for (int64_t i = 0, row = block.first_row; i < tiles.count; row += tiles.Rows(i++)) {
      kTiles[tiles.Rows(i) - 1](block.args, row, panel);
    }
  }
}

template <int kBits>
void MultiplyManyRows(const NBitsBlock& block, float* scratch) {
  const NBitsArgs& args = block.args;
  const PackedNBits& b = *args.b;
  for (int64_t first = 0; first < b.k; first += kNBitsSlice) {
    const int64_t length = std::min(kNBitsSlice, b.k - first);
    for (int64_t panel = block.first_panel; panel < block.end_panel; panel += 2) {
      const int64_t panels = std::min<int64_t>(2, block.end_panel - panel);
      for (int64_t p = 0; p < panels; ++p) {
        float* to = scratch + p * length * kWidth;
        ForEachWeight<kBits, 1>(b, panel + p, first, first + length,
                                [to, first](int64_t k, int v, V weights) HWY_ATTR {
                                  hn::Store(weights, D(), to + (k - first) * kWidth + v * kLanes);
                                });
      }
      const int64_t column = panel * kWidth;
      const int64_t start = block.first_row * b.columns + column;
      const float* addend = first == 0 ? args.residual : args.c;
      Gemm({.rows = block.rows,
            .a = args.a + block.first_row * b.k + first,
            .a_stride = b.k,
            .b = {scratch, length, std::min(panels * kWidth, b.columns - column), length * kWidth},
            .c = args.c + start,
            .c_stride = b.columns,
            .epilogue = {.bias = first == 0 && args.bias != nullptr ? args.bias + column : nullptr,
                         .residual = addend != nullptr ? addend + start : nullptr,
                         .residual_stride = b.columns},
            .next_b = scratch});
    }
  }
}

void MultiplyFloatRowsOnTarget(const NBitsBlock& block, float* scratch) {
  const bool four = block.args.b->bits == 4;
  if (block.rows > kMaxRowsWithoutScratch) {
    return four ? MultiplyManyRows<4>(block, scratch) : MultiplyManyRows<8>(block, scratch);
  }
  constexpr auto kHeights = std::make_integer_sequence<int, kTileRows>();
  four ? MultiplyFewRows<4>(block, kHeights) : MultiplyFewRows<8>(block, kHeights);
}

void DequantizeColumnOnTarget(const PackedNBits& b, int64_t column, float* out) {
  const int64_t lane = column % kWidth;
  const uint32_t mask = (1U << b.bits) - 1;
  const std::byte* block = b.Panel(column / kWidth);
  for (int64_t k = 0; k < b.k; block += b.block_bytes) {
    V scales[2];
    V zeros[2];
    LoadScalesAndZeros(b, block, scales, zeros);
    const float scale = hn::ExtractLane(scales[lane / kLanes], lane % kLanes);
    const float zero = hn::ExtractLane(zeros[lane / kLanes], lane % kLanes);
    const std::byte* words = block + b.codes_offset + 4 * lane;
    for (const int64_t end = std::min(b.k, k + b.block_size); k < end; words += kWordRowBytes) {
      uint32_t word = 0;
      std::memcpy(&word, words, sizeof(word));
      for (int shift = 0; shift < 32 && k < end; shift += b.bits) {
        out[k++] = (static_cast<float>(word >> shift & mask) - zero) * scale;
      }
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(MultiplyFloatRowsOnTarget);
HWY_EXPORT(DequantizeColumnOnTarget);

void MultiplyFloatRows(const NBitsBlock& block, float* scratch) {
  HWY_DYNAMIC_DISPATCH(MultiplyFloatRowsOnTarget)(block, scratch);
}

void PackedNBits::DequantizeColumn(int64_t column, float* out) const {
  HWY_DYNAMIC_DISPATCH(DequantizeColumnOnTarget)(*this, column, out);
}

}  // namespace onnxd::simd
#endif
