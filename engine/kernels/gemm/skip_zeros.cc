#include "engine/kernels/gemm/skip_zeros.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <span>
#include <type_traits>
#include <utility>

#include "engine/kernels/gemm/gemm_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/skip_zeros.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// The kernel loads one vector for each FMA, which has been measured to pay only on these targets.
#if HWY_TARGET <= HWY_AVX2

using namespace gemm;
using enum WeightType;

constexpr int kVectors = 2 * kSparsePanels;
constexpr int64_t kColumns = kSparsePanels * kWidth;
// One bit of a mask for each step along K.
constexpr int64_t kMaxChunk = 64;

// K is taken in chunks of this length, whose weights stay in L1 while every row passes over them.
int64_t ChunkLength() {
  constexpr int64_t kBytes = kMaxChunk * kColumns * sizeof(float);
  static const bool fits = std::max<int64_t>(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32 << 10) > kBytes;
  return fits ? kMaxChunk : kMaxChunk / 2;
}

// A bit for each lane that is not zero. NaN is not zero.
template <bool kPairs>
HWY_INLINE uint64_t NonZeroLanes(V values) {
  // A pair may look like a subnormal float, which the CPU can be set to take as zero.
  const hn::Rebind<std::conditional_t<kPairs, uint32_t, float>, D> d;
  const auto is_zero = hn::Eq(hn::BitCast(d, values), hn::Zero(d));
  return hn::BitsFromMask(d, is_zero) ^ ((uint64_t{1} << kLanes) - 1);
}

template <bool kPairs>
HWY_INLINE uint64_t NonZeros(const float* values, int64_t count) {
  uint64_t mask = 0;
  if (count == kMaxChunk) {
    ONNXD_UNROLLED for (int64_t i = 0; i < kMaxChunk; i += kLanes) {
      mask |= NonZeroLanes<kPairs>(hn::LoadU(D(), values + i)) << i;
    }
    return mask;
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    mask |= NonZeroLanes<kPairs>(hn::LoadN(D(), values + i, count - i)) << i;
  }
  return mask;
}

bool Fits(int64_t length, int64_t columns) {
  return columns >= kColumns && length >= kMaxChunk / 2;
}

// AMD's cores come much nearer than Intel's to loading two vectors in every cycle.
double FixedCost() { return __builtin_cpu_is("amd") != 0 ? 0.08 : 0.2; }

bool Pays(const GemmArgs& args, double rival_cost) {
  const int64_t segments = std::max<int64_t>(std::ssize(args.segments), 1);
  const int64_t length = args.b.k / segments;
  if (!Fits(length, args.b.columns)) return false;
  // The kernel's costs, as fractions of the dense kernel's time, are its share of non-zero values,
  // a fixed cost for each row in each chunk, and loading the weights into L1.
  const double chunks_per_step = static_cast<double>(CeilDiv(length, ChunkLength())) / length;
  // One row is bound by memory. Only AMD's prefetchers are known to follow its kernel.
  const double most_for_one_row = __builtin_cpu_is("amd") == 0 ? 0.35
                                  : HWY_TARGET <= HWY_AVX3     ? 0.7
                                                               : 0.55;
  const double most_non_zero =
      args.rows == 1 ? most_for_one_row
                     : rival_cost - FixedCost() - 10 * chunks_per_step - 4.0 / args.rows;
  if (most_non_zero <= 0) return false;

  // Multiples of two irrational fractions spread the samples evenly over rows and K.
  constexpr int kSamples = 32;
  int64_t non_zero = 0;
  for (int i = 1; i <= kSamples; ++i) {
    const int64_t row = args.rows * (i * 773 % 1024) / 1024;
    const int64_t along = i * 583 % 1024 * segments;
    const int64_t segment = args.segments.empty() ? 0 : args.segments[along / 1024];
    const float* values = RowOfA(args, row) + segment + (length - kLanes) * (along % 1024) / 1024;
    non_zero += std::popcount(NonZeroLanes<false>(hn::LoadU(D(), values)));
    // Dense data is known at once.
    if (i == 3 && non_zero == 3 * kLanes) return false;
  }
  return non_zero < most_non_zero * (kSamples * kLanes);
}

// A range of K, for one group of panels.
struct Chunk {
  // The offset of its values from the start of a row of A, and their number.
  int64_t offset;
  int64_t length;
  // float32 weights.
  const float* b;
  int64_t panel_stride;
  // The sums that a row starts from. With a stride of 0, all rows start alike.
  const float* start;
  int64_t start_stride;
  // The next chunk's weights, of which each row prefetches `fetch_lines` cache lines a panel.
  const float* fetch;
  int64_t fetch_lines;
};

// Adds the chunk's terms to each row's sums, and passes those to `done`.
template <bool kPairs, typename Done>
HWY_INLINE void MultiplyChunk(const GemmArgs& args, const Chunk& chunk, Done done) {
  const D d;
  const float* fetch = chunk.fetch;
  // Each mask is made a row ahead, so that the end of a row's loop is known early.
  const float* next_row = RowOfA(args, 0) + chunk.offset;
  uint64_t next_mask = NonZeros<kPairs>(next_row, chunk.length);
  for (int64_t r = 0; r < args.rows; ++r) {
    const float* row =
        std::exchange(next_row, RowOfA(args, std::min(r + 1, args.rows - 1)) + chunk.offset);
    uint64_t mask = std::exchange(next_mask, NonZeros<kPairs>(next_row, chunk.length));
    const float* later_row = RowOfA(args, std::min(r + 3, args.rows - 1)) + chunk.offset;
    ONNXD_UNROLLED for (int64_t i = 0; i < kMaxChunk; i += kAlignment / sizeof(float)) {
      __builtin_prefetch(later_row + i);
    }
    for (int64_t line = 0; line < chunk.fetch_lines; ++line, fetch += kAlignment / sizeof(float)) {
      ONNXD_UNROLLED for (int panel = 0; panel < kSparsePanels; ++panel) {
        __builtin_prefetch(fetch + panel * args.b.panel_stride, 0, 2);
      }
    }
    V sums[1][kVectors];
    const float* start = chunk.start + r * chunk.start_stride;
    ForEach(sums, [&](V& sum, int, int v) HWY_ATTR { sum = hn::LoadU(d, start + v * kLanes); });
    for (; mask != 0; mask &= mask - 1) {
      const uint64_t k = hwy::Num0BitsBelowLS1Bit_Nonzero64(mask);
      const V a = hn::Set(d, row[k]);
      const float* b = chunk.b + k * kWidth;
      ForEach(sums, [&](V& sum, int, int v) HWY_ATTR {
        const V weights = hn::LoadU(d, b + v / 2 * chunk.panel_stride + v % 2 * kLanes);
        sum = kPairs ? AddPairProducts(a, weights, sum) : hn::MulAdd(a, weights, sum);
      });
    }
    done(r, sums);
  }
}

template <bool kPairs>
HWY_NOINLINE void MultiplyAndKeep(const GemmArgs& args, const Chunk chunk, float* partial) {
  MultiplyChunk<kPairs>(args, chunk, [partial](int64_t r, V(&sums)[1][kVectors]) HWY_ATTR {
    ForEach(sums, [&](V& sum, int, int v)
                      HWY_ATTR { hn::Store(sum, D(), partial + r * kColumns + v * kLanes); });
  });
}

template <bool kPairs>
HWY_NOINLINE void MultiplyAndFinish(const GemmArgs& args, const Chunk chunk, TileOutput out) {
  MultiplyChunk<kPairs>(args, chunk, [&out](int64_t, V(&sums)[1][kVectors]) HWY_ATTR {
    if (out.epilogue.residual != nullptr) {
      const float* below = out.epilogue.residual + 2 * out.epilogue.residual_stride;
      ONNXD_UNROLLED for (int64_t i = 0; i < kColumns; i += kAlignment / sizeof(float)) {
        __builtin_prefetch(below + i);
      }
    }
    Finish(sums, out);
    out.Advance(1, 0);
  });
}

// Makes `chunk` read a float32 copy of its 16-bit weights, which is written to `memory`.
template <WeightType kType>
void Upcast(Chunk& chunk, float* memory) {
  for (int64_t panel = 0; panel < kSparsePanels; ++panel) {
    for (int64_t k = 0; k < chunk.length; ++k) {
      V left;
      V right;
      LoadPanelRow<kType>(chunk.b + panel * chunk.panel_stride + k * RowFloats(kType), left, right);
      StorePanelRow<kFloat32>(left, right, memory + (panel * chunk.length + k) * kWidth);
    }
  }
  chunk.b = memory;
  chunk.panel_stride = chunk.length * kWidth;
}

// Some non-zero values of one row, and where their weights are in a panel.
struct Terms {
  static constexpr int kCount = 32;
  float values[kCount];
  int64_t offsets[kCount];
};

// The loop over the terms is unrolled, so that each of its loads advances by one panel at a time.
// The CPU's stride prefetcher then fetches just the weights that are needed. Going down a whole
// panel would start its stream prefetcher, which reads the skipped weights too.
HWY_NOINLINE void AddToAllColumns(const Terms& terms, const PackedB& b, float* sums) {
  const D d;
  const float* panel = b.data;
  for (const float* end = sums + b.columns; sums != end; sums += kWidth, panel += b.panel_stride) {
    V left = hn::Load(d, sums);
    V right = hn::Load(d, sums + kLanes);
    ONNXD_UNROLLED for (int i = 0; i < Terms::kCount; ++i) {
      const V value = hn::Set(d, terms.values[i]);
      left = hn::MulAdd(value, hn::LoadU(d, panel + terms.offsets[i]), left);
      right = hn::MulAdd(value, hn::LoadU(d, panel + terms.offsets[i] + kLanes), right);
    }
    hn::Store(left, d, sums);
    hn::Store(right, d, sums + kLanes);
  }
}

// One row times float32 weights. `sums` has a float for each column.
void MultiplyOneRow(const GemmArgs& args, float* sums) {
  const int64_t columns = args.b.columns;
  TileOutput out(args);
  if (out.StartsFromBias()) {
    std::copy_n(out.epilogue.bias, columns, sums);
  } else {
    std::fill_n(sums, columns, 0.0f);
  }
  const int64_t length = args.b.k / std::ssize(args.segments);
  Terms terms = {};
  int count = 0;
  int64_t offset = 0;
  for (const int64_t segment : args.segments) {
    for (const float value : std::span(RowOfA(args, 0) + segment, length)) {
      terms.values[count] = value;
      terms.offsets[count] = std::exchange(offset, offset + kWidth);
      count += value != 0 ? 1 : 0;
      if (count < Terms::kCount) continue;
      AddToAllColumns(terms, args.b, sums);
      count = 0;
    }
  }
  if (count > 0) {
    std::fill(terms.values + count, terms.values + Terms::kCount, 0.0f);
    std::fill(terms.offsets + count, terms.offsets + Terms::kCount, terms.offsets[0]);
    AddToAllColumns(terms, args.b, sums);
  }
  for (int64_t column = 0; column < columns; column += kWidth, out.Advance(0, kWidth)) {
    V tile[1][2] = {{hn::Load(D(), sums + column), hn::Load(D(), sums + column + kLanes)}};
    Finish(tile, out);
  }
  SweepActivation(args, 0, 1, 0, columns);
}

void Multiply(const GemmArgs& args) {
  // C cannot hold the partial sums, since it may be the residual too.
  HWY_ALIGN float partial[kMaxSparseRows * kColumns];
  if (args.rows == 1 && args.b.format.type == kFloat32) {
    // These sums stay in the L1 cache.
    constexpr int64_t kStep = 4 << 10;
    for (int64_t first = 0; first < args.b.columns; first += kStep) {
      MultiplyOneRow(args.Columns(first, std::min(kStep, args.b.columns - first)), partial);
    }
    return;
  }
  HWY_ALIGN float upcast[kMaxChunk * kColumns];
  // Pairs are laid out as if each were a float32 weight.
  const bool pairs = args.b.format.type == kRoundedPairs;
  const WeightType type = pairs ? kFloat32 : args.b.format.type;
  const int64_t length = args.b.k / std::ssize(args.segments);
  const int64_t step = ChunkLength();
  // One row must not fetch the weights that it skips.
  const int64_t fetch_lines =
      args.rows == 1 ? 0 : CeilDiv(step * RowFloats(type) * sizeof(float), args.rows * kAlignment);
  TileOutput out(args);
  for (int64_t column = 0; column < args.b.columns; column += kColumns, out.Advance(0, kColumns)) {
    const float* panels = args.b.data + column / kWidth * args.b.panel_stride;
    const bool is_last = column + kColumns == args.b.columns;
    const float* next_panels = is_last && args.next_b != nullptr
                                   ? args.next_b
                                   : panels + kSparsePanels * args.b.panel_stride;
    int64_t k = 0;
    for (const int64_t segment : args.segments) {
      for (int64_t first = 0; first < length; first += step) {
        Chunk chunk = {.offset = segment + first,
                       .length = std::min(step, length - first),
                       .b = panels + k * RowFloats(type),
                       .panel_stride = args.b.panel_stride,
                       .start = partial,
                       .start_stride = kColumns,
                       .fetch = next_panels,
                       .fetch_lines = fetch_lines};
        if (k == 0) {
          chunk.start = out.StartsFromBias() ? out.epilogue.bias : kZeros;
          chunk.start_stride = 0;
        }
        if (type == kBFloat16) Upcast<kBFloat16>(chunk, upcast);
        if (type == kFloat16) Upcast<kFloat16>(chunk, upcast);
        k += chunk.length;
        if (k == args.b.k) {
          (pairs ? MultiplyAndFinish<true> : MultiplyAndFinish<false>)(args, chunk, out);
        } else {
          chunk.fetch = panels + k * RowFloats(type);
          (pairs ? MultiplyAndKeep<true> : MultiplyAndKeep<false>)(args, chunk, partial);
        }
      }
    }
    SweepActivation(args, 0, args.rows, column, kColumns);
  }
}

#else

bool Fits(int64_t /*length*/, int64_t /*columns*/) { return false; }
bool Pays(const GemmArgs& /*args*/, double /*rival_cost*/) { return false; }
void Multiply(const GemmArgs& args) { MultiplyPanelByPanel(args); }

#endif

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(Fits);
HWY_EXPORT(Pays);
HWY_EXPORT(Multiply);

bool MaySkipZeros(int64_t length, int64_t columns, WeightFormat format) {
  return format.finite && HWY_DYNAMIC_DISPATCH(Fits)(length, columns);
}

bool PaysToSkipZeros(const GemmArgs& args, double rival_cost) {
  // One row gains by the weights that it never reads. Upcasting would read them all.
  const bool saves_reads = args.rows == 1 && args.b.format.type == WeightType::kFloat32 &&
                           args.b.k * args.b.columns >= 1 << 18;
  // Zero times NaN or infinity is NaN, so only finite weights can be left out.
  return args.b.format.finite && (args.rows > TileRows() || saves_reads) &&
         HWY_DYNAMIC_DISPATCH(Pays)(args, rival_cost);
}

void MultiplySkippingZeros(const GemmArgs& args) { HWY_DYNAMIC_DISPATCH(Multiply)(args); }

}  // namespace onnxd::simd
#endif
