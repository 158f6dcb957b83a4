// A block of A is rounded once, into rows on the stack, and is then multiplied by two panels at a
// time.
#include "engine/kernels/gemm/bf16.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/gemm/skip_zeros.h"
#include "engine/weights/packing_scope.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/bf16.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3

using namespace gemm;
using Halves = hn::Repartition<uint16_t, D>;

constexpr int kTileRows = 6;
constexpr int64_t kColumns = kBf16Panels * kWidth;
constexpr int64_t kBlockRows = 128;
static_assert(kBlockRows <= kMaxSparseRows);
constexpr int64_t kMaxSlice = 1024;
// The distance between rounded rows. An odd number of cache lines spreads them over the sets.
constexpr int64_t kPitch = kMaxSlice + kWidth;

// Intel's dot product does no more multiplications in a cycle than its FMA.
bool IsFast() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

// Rounds to nearest even, and keeps NaN.
HWY_INLINE hn::Vec<Halves> Rounded(V first, V second) {
  hn::Vec<Halves> both;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both.raw) : "v"(second.raw), "v"(first.raw));
  return both;
}

// Lanes with `low` rounded in their low halves, and `high` in their high halves.
HWY_INLINE V Paired(const float* low, const float* high) {
  const hn::RebindToUnsigned<D> words;
  const hn::Half<Halves> half;
  const auto both = Rounded(hn::LoadU(D(), low), hn::LoadU(D(), high));
  return hn::BitCast(D(),
                     hn::Or(hn::PromoteTo(words, hn::LowerHalf(half, both)),
                            hn::ShiftLeft<16>(hn::PromoteTo(words, hn::UpperHalf(half, both)))));
}

void StorePairs(absl::FunctionRef<const float*(int64_t)> row, int64_t k, float* to) {
  for (int64_t i = 0; i + 1 < k; i += 2, to += kWidth) {
    const float* even = row(i);
    const float* odd = row(i + 1);
    hn::StoreU(Paired(even, odd), D(), to);
    hn::StoreU(Paired(even + kLanes, odd + kLanes), D(), to + kLanes);
  }
  if (k % 2 != 0) hn::StoreU(Paired(row(k - 1), row(k - 1) + kLanes), D(), to);
}

// The first `count` lanes, which may be fewer than none.
HWY_INLINE hn::Mask<D> First(int64_t count) {
  return hn::FirstN(D(), std::clamp<int64_t>(count, 0, kLanes));
}

// Rounds `count` values of each row of A, from step `first` of K on. Up to kWidth - 1 values after
// those of a row are overwritten.
void RoundRows(const GemmArgs& args, int64_t first, int64_t count, uint16_t* rounded) {
  const D d;
  const int64_t length = args.b.k / std::ssize(args.segments);
  for (int64_t done = 0; done < count;) {
    const int64_t along = (first + done) % length;
    const int64_t offset = args.segments[(first + done) / length] + along;
    const int64_t run = std::min(length - along, count - done);
    const int64_t whole = run / kWidth * kWidth;
    const auto left = First(run - whole);
    const auto right = First(run - whole - kLanes);
    for (int64_t r = 0; r < args.rows; ++r) {
      const float* from = RowOfA(args, r) + offset;
      uint16_t* to = rounded + r * kPitch + done;
      for (int64_t i = 0; i < whole; i += kWidth) {
        hn::StoreU(Rounded(hn::LoadU(d, from + i), hn::LoadU(d, from + i + kLanes)), Halves(),
                   to + i);
      }
      if (whole == run) continue;
      hn::StoreU(Rounded(hn::MaskedLoad(left, d, from + whole),
                         hn::MaskedLoad(right, d, from + whole + kLanes)),
                 Halves(), to + whole);
    }
    done += run;
  }
}

// Memory that is prefetched at an even pace: `step` bytes for each pair of steps along K. The
// addresses need not be valid.
struct Stream {
  Stream(const float* from, int64_t floats, int64_t pairs)
      : next(reinterpret_cast<uintptr_t>(from)),
        step(std::min<int64_t>(CeilDiv(floats * sizeof(float), pairs), kAlignment)) {}

  static HWY_INLINE void Fetch(uintptr_t address) { asm("prefetcht1 (%0)" : : "r"(address)); }

  uintptr_t next;
  uintptr_t step;
};

// A walk down the rows of a block, for one or two panels.
struct Walk {
  const uint16_t* a;
  PackedB b;
  TileOutput out;
  // The next two panels, and the next block of A.
  Stream weights;
  Stream input;
};

// Like Finish, for a tile of which only the first `columns` are stored.
template <int kRows, int kVectors>
HWY_INLINE void FinishColumns(V (&sums)[kRows][kVectors], const TileOutput& out, int64_t columns) {
  const D d;
  const Epilogue& epilogue = out.epilogue;
  hn::Mask<D> masks[kVectors];
  ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) masks[v] = First(columns - v * kLanes);
  if (epilogue.alpha != 1) {
    const V alpha = hn::Set(d, epilogue.alpha);
    const float* bias = epilogue.bias != nullptr ? epilogue.bias : kZeros;
    ForEach(sums, [&](V& sum, int, int v) HWY_ATTR {
      sum = hn::MulAdd(sum, alpha, hn::MaskedLoad(masks[v], d, bias + v * kLanes));
    });
  }
  if (epilogue.residual != nullptr) {
    ForEach(sums, [&](V& sum, int r, int v) HWY_ATTR {
      const float* from = epilogue.residual + r * epilogue.residual_stride + v * kLanes;
      sum = hn::Add(sum, hn::MaskedLoad(masks[v], d, from));
    });
  }
  if (epilogue.activation.is_clamp()) {
    const V low = hn::Set(d, out.low);
    const V high = hn::Set(d, out.high);
    ForEach(sums, [&](V& sum, int, int) HWY_ATTR { sum = Between(sum, low, high); });
  }
  ForEach(sums, [&, c = out.c, stride = out.c_stride](V& sum, int r, int v)
                    HWY_ATTR { hn::BlendedStore(sum, masks[v], d, c + r * stride + v * kLanes); });
}

template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(Walk& walk) {
  const D d;
  const TileOutput& out = walk.out;
  const float* start = out.StartsFromBias() ? out.epilogue.bias : kZeros;
  V sums[kRows][kVectors];
  ForEach(sums, [&](V& sum, int r, int v) HWY_ATTR {
    sum = r > 0 ? sums[0][v]
                : hn::MaskedLoad(First(walk.b.columns - v * kLanes), d, start + v * kLanes);
    __builtin_prefetch(out.c + r * out.c_stride + v * kLanes);
    if (out.epilogue.residual == nullptr) return;
    __builtin_prefetch(out.epilogue.residual + r * out.epilogue.residual_stride + v * kLanes);
  });
  const uint16_t* a = walk.a;
  const float* b = walk.b.data;
  const int64_t panel_stride = walk.b.panel_stride;
  Stream weights = walk.weights;
  Stream input = walk.input;
  for (const uint16_t* end = a + (walk.b.k & ~1); a != end; a += 2, b += kWidth) {
    V pairs[kVectors];
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      pairs[v] = hn::LoadU(d, b + v / 2 * panel_stride + v % 2 * kLanes);
    }
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
      float bits;
      hwy::CopyBytes<sizeof(bits)>(a + r * kPitch, &bits);
      const V factors = hn::Set(d, bits);
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = AddPairProducts(factors, pairs[v], sums[r][v]);
      }
    }
    Stream::Fetch(weights.next);
    Stream::Fetch(weights.next + panel_stride * sizeof(float));
    Stream::Fetch(input.next);
    weights.next += weights.step;
    input.next += input.step;
  }
  if (walk.b.k % 2 != 0) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; v += 2) {
      V left;
      V right;
      LoadPanelRow<WeightType::kBFloat16>(b + v / 2 * panel_stride, left, right);
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        const V factor = hn::Set(d, std::bit_cast<float>(uint32_t{a[r * kPitch]} << 16));
        sums[r][v] = hn::MulAdd(factor, left, sums[r][v]);
        sums[r][v + 1] = hn::MulAdd(factor, right, sums[r][v + 1]);
      }
    }
  }
  FinishColumns(sums, out, walk.b.columns);
  walk.a += kRows * kPitch;
  walk.out.Advance(kRows, 0);
  walk.weights = weights;
  walk.input = input;
}

template <int kVectors, int... kIndex>
constexpr auto TilesOf(std::integer_sequence<int, kIndex...>) {
  return std::array{MultiplyTile<kIndex + 1, kVectors>...};
}

template <int kVectors>
constexpr auto kTiles = TilesOf<kVectors>(std::make_integer_sequence<int, kTileRows>());

// Runs the kernel that skips zeros on as many columns as it takes, if it pays. Returns their
// number.
int64_t SkipZeros(const GemmArgs& args, const uint16_t* rounded) {
  static constexpr int64_t kWholeRow[] = {0};
  GemmArgs pairs = args.Columns(0, args.b.columns - args.b.columns % (kSparsePanels * kWidth));
  pairs.a = reinterpret_cast<const float*>(rounded);
  pairs.a_stride = kPitch / 2;
  pairs.row_offsets = nullptr;
  pairs.segments = kWholeRow;
  pairs.b.k /= 2;
  if (args.b.k % 2 != 0 || !PaysToSkipZeros(pairs)) return 0;
  MultiplySkippingZeros(pairs);
  return pairs.b.columns;
}

// Multiplies the rows at `rounded`, which take the place of A. `next_a` is prefetched.
void MultiplyRounded(const GemmArgs& args, const uint16_t* rounded, std::span<const float> next_a) {
  const RowTiles tiles(args.rows, kTileRows);
  const int64_t pairs = tiles.count * CeilDiv(args.b.k, 2);
  Stream input(next_a.data(), std::ssize(next_a), pairs * CeilDiv(args.b.columns, kColumns));
  for (int64_t column = SkipZeros(args, rounded); column < args.b.columns; column += kColumns) {
    const GemmArgs part = args.Columns(column, std::min(kColumns, args.b.columns - column));
    const float* next_b = column + kColumns < args.b.columns
                              ? part.b.data + kBf16Panels * args.b.panel_stride
                              : args.next_b;
    Walk walk = {rounded, part.b, TileOutput(part), {next_b, args.b.k * kLanes, pairs}, input};
    const auto& kernels = part.b.columns > kWidth ? kTiles<4> : kTiles<2>;
    for (int64_t tile = 0; tile < tiles.count; ++tile) kernels[tiles.Rows(tile) - 1](walk);
    input = walk.input;
    SweepActivation(part, 0, part.rows, 0, part.b.columns);
  }
}

// The memory that `count` rows of A from `first` on read, and the rows before them do not. It is
// exact for a dense matrix, and close enough for the windows of an image.
std::span<const float> NewInput(const GemmArgs& args, int64_t first, int64_t count) {
  const int64_t end = args.segments.back() + args.b.k / std::ssize(args.segments);
  const float* from = RowOfA(args, first - 1) + end;
  return {from, std::max(from, RowOfA(args, first + count - 1) + end)};
}

void Multiply(const GemmArgs& args) {
  HWY_ALIGN uint16_t rounded[kBlockRows * kPitch];
  const int64_t k = args.b.k;
  // Slicing decides where sums are rounded, so it must not depend on the rows.
  const int64_t slice = RoundUp(CeilDiv(k, CeilDiv(k, kMaxSlice)), kWidth);
  // While B stays in the L2 cache, short blocks let the reading of A overlap the arithmetic.
  const bool b_stays = k * args.b.columns <= CacheFloats() / 2;
  const int64_t most = b_stays && args.rows > kBlockRows ? 8 * kTileRows : kBlockRows;
  const RowTiles blocks(args.rows, most);
  for (int64_t block = 0, row = 0; block < blocks.count; row += blocks.Rows(block++)) {
    const GemmArgs rows = args.Rows(row, blocks.Rows(block));
    const bool is_last = block + 1 == blocks.count;
    for (int64_t first = 0; first < k; first += slice) {
      GemmArgs part = rows;
      part.b = args.b.Rows(first, std::min(slice, k - first));
      std::span<const float> next_a(args.a, 0);
      if (first + slice < k) {
        part.epilogue.activation = Activation();
        part.next_b = args.b.Rows(first + slice, 0).data;
      } else {
        if (!is_last || args.next_b == nullptr) part.next_b = args.b.data;
        if (!is_last) next_a = NewInput(args, row + rows.rows, blocks.Rows(block + 1));
      }
      // C carries the sums from one slice to the next.
      if (first > 0) {
        part.epilogue = {args.epilogue.alpha, nullptr, rows.c, rows.c_stride,
                         part.epilogue.activation};
      }
      RoundRows(rows, first, part.b.k, rounded);
      MultiplyRounded(part, rounded, next_a);
    }
  }
}

#else

// No weights are packed for the kernel on these targets.
bool IsFast() { return false; }
void StorePairs(absl::FunctionRef<const float*(int64_t)> /*row*/, int64_t /*k*/, float* /*to*/) {}
void Multiply(const GemmArgs& /*args*/) {}

#endif

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(IsFast);
HWY_EXPORT(StorePairs);
HWY_EXPORT(Multiply);

bool HasFastBf16() { return HWY_DYNAMIC_DISPATCH(IsFast)(); }

bool PacksRoundedPairs(int64_t k, int64_t columns) {
  // Gemm would halve a longer K to check for interruptions, perhaps in the middle of a pair.
  constexpr int64_t kMaxK = 1 << 20;
  return PackingScope::WantedPrecision() == Precision::kBFloat16 && k > 64 && k <= kMaxK &&
         columns > 16 && HasFastBf16();
}

void StoreRoundedPairs(absl::FunctionRef<const float*(int64_t)> row, int64_t k, float* to) {
  HWY_DYNAMIC_DISPATCH(StorePairs)(row, k, to);
}

void MultiplyInBf16(const GemmArgs& args) { HWY_DYNAMIC_DISPATCH(Multiply)(args); }

}  // namespace onnxd::simd
#endif
