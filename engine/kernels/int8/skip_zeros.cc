#include "engine/kernels/int8/skip_zeros.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/scratch.h"

#ifndef ONNXD_KERNELS_INT8_SKIP_ZEROS_ONCE_
#define ONNXD_KERNELS_INT8_SKIP_ZEROS_ONCE_
namespace onnxd::simd::sparse_int8 {

// K is cut into slices. A slice of B stays in the L1 cache, and a position in it fits in a byte.
constexpr int64_t kSlice = 256;
// The rows that are gathered at once, or that go through the epilogue together.
constexpr int64_t kBatch = 16;

struct Scratch {
  Scratch(int64_t rows, int64_t k, uint8_t* memory)
      : slices(CeilDiv(k, kSlice)),
        list_bytes(rows * kSlice + kAlignment),
        gather_stride(RoundUp(k + kGatherSlack, kAlignment)),
        layout(reinterpret_cast<std::byte*>(memory)),
        gathered(layout.Take<uint8_t>(kBatch * gather_stride)),
        weights(layout.Take<uint8_t>(kSlice * kSparseInt8Columns)),
        sums(layout.Take<int32_t>(RoundUp(rows, kBatch) * kSparseInt8Columns)),
        ends(layout.Take<int32_t>(slices * (rows + 1))),
        values(layout.Take<uint8_t>(slices * list_bytes)),
        positions(layout.Take<uint8_t>(slices * list_bytes)) {}

  int64_t slices;
  int64_t list_bytes;
  int64_t gather_stride;
  ScratchLayout layout;
  uint8_t* gathered;
  // One slice of B, as [kSlice, kSparseInt8Columns].
  uint8_t* weights;
  // The sums of the slices so far.
  int32_t* sums;
  // Each slice has a list of its non-zero values, row after row, and one of their positions. A
  // row's part is padded with zeros to a multiple of 4. `ends` has a 0 and then where each part
  // ends, as [slices, rows + 1].
  int32_t* ends;
  uint8_t* values;
  uint8_t* positions;
};

}  // namespace onnxd::simd::sparse_int8
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/skip_zeros.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::sparse {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
using namespace int8;
using namespace sparse_int8;

constexpr int64_t kColumns = kSparseInt8Columns;

bool CpuCanSkip() { return CpuHasDots() && __builtin_cpu_supports("avx512vbmi2") != 0; }

// Moves the chosen bytes to the front, and zeroes the rest. The target itself lacks VBMI2.
HWY_INLINE Bytes CompressBytes(Bytes x, hn::Mask<decltype(kBytes)> chosen) {
  asm("vpcompressb %0, %0%{%1%}%{z%}" : "+v"(x.raw) : "Yk"(chosen.raw));
  return x;
}

// Returns `count` rows of A from `first` on, at most kBatch, and their stride.
std::pair<const uint8_t*, int64_t> RowsOfA(const Int8GemmArgs& args, int64_t first, int64_t count,
                                           const Scratch& scratch) {
  if (!args.gather) return {args.a + first * args.a_stride, args.a_stride};
  args.gather(first, count, scratch.gathered, scratch.gather_stride);
  return {scratch.gathered, scratch.gather_stride};
}

// The share of non-zero values in a few rows.
double SampleDensity(const Int8GemmArgs& args, uint8_t* memory) {
  constexpr int64_t kSamples = 5;
  const int64_t k = args.b->k;
  const Scratch scratch(0, k, memory);
  const Bytes zero = hn::Set(kBytes, args.a_quantization.flip());
  size_t count = 0;
  for (int64_t i = 0; i < kSamples; ++i) {
    // Uneven steps, so that the rows are not all in one column of an image.
    const int64_t row = args.rows * (8 + 19 * i) / 97;
    const uint8_t* values = RowsOfA(args, row, 1, scratch).first;
    for (int64_t at = 0; at < k; at += kVectorBytes) {
      count += hn::CountTrue(kBytes, hn::Ne(hn::LoadNOr(zero, kBytes, values + at, k - at), zero));
    }
  }
  return static_cast<double>(count) / static_cast<double>(kSamples * k);
}

void ListNonZeros(const Int8Block& block, const Scratch& scratch) {
  const int64_t k = block.args.b->k;
  const Bytes flip = hn::Set(kBytes, block.args.a_quantization.flip());
  for (int64_t first = 0; first < block.rows; first += kBatch) {
    const int64_t rows = std::min(kBatch, block.rows - first);
    const auto [a, stride] = RowsOfA(block.args, block.first_row + first, rows, scratch);
    for (int64_t slice = 0; slice < scratch.slices; ++slice) {
      const int64_t width = std::min(kSlice, k - slice * kSlice);
      uint8_t* values = scratch.values + slice * scratch.list_bytes;
      uint8_t* positions = scratch.positions + slice * scratch.list_bytes;
      int32_t* ends = scratch.ends + slice * (block.rows + 1) + first;
      if (first == 0) ends[0] = 0;
      size_t end = ends[0];
      for (int64_t r = 0; r < rows; ++r) {
        const uint8_t* from = a + r * stride + slice * kSlice;
        Bytes places = hn::Iota(kBytes, 0);
        const auto append = [&](Bytes raw) HWY_ATTR {
          const auto non_zero = hn::Ne(raw, flip);
          hn::StoreU(CompressBytes(hn::Xor(raw, flip), non_zero), kBytes, values + end);
          hn::StoreU(CompressBytes(places, non_zero), kBytes, positions + end);
          end += hn::CountTrue(kBytes, non_zero);
          places = hn::Add(places, hn::Set(kBytes, kVectorBytes));
        };
        int64_t at = 0;
        for (; at + kVectorBytes <= width; at += kVectorBytes) append(hn::LoadU(kBytes, from + at));
        if (at < width) append(hn::LoadNOr(flip, kBytes, from + at, width - at));
        std::memset(values + end, 0, 4);
        std::memset(positions + end, 0, 4);
        end = (end + 3) & ~size_t{3};
        ends[r + 1] = static_cast<int32_t>(end);
      }
    }
  }
}

// The quads of one slice of B, in kColumns columns. Past B's last panel, that panel is repeated.
struct SliceOfB {
  static constexpr int kPanels = kColumns / kPanelWidth;

  SliceOfB(const PackedInt8& b, int64_t column, int64_t slice)
      : quads(CeilDiv(std::min(kSlice, b.k - slice * kSlice), 4)) {
    for (int i = 0; i < kPanels; ++i) {
      const int64_t panel = std::min(column / kPanelWidth + i, std::ssize(b.panels) - 1);
      panels[i] =
          b.weights.data<uint8_t>() + (b.panels[panel].first + slice * kSlice / 4) * kQuadBytes;
    }
  }

  // Writes the rows whose InterleaveBytes gives the quads back.
  void Separate(uint8_t* to) const {
    const Bytes transpose =
        hn::Dup128VecFromValues(kBytes, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const hn::Repartition<int64_t, decltype(kInts)> longs;
    for (int64_t quad = 0; quad < quads; ++quad, to += 4 * kColumns) {
      ONNXD_UNROLLED for (int64_t strip = 0; strip < 2; ++strip) {
        const auto load = [&](int v) HWY_ATTR {
          const uint8_t* from =
              panels[2 * strip + v / 2] + quad * kQuadBytes + v % 2 * kVectorBytes;
          return hn::BitCast(kInts, hn::TableLookupBytes(hn::Load(kBytes, from), transpose));
        };
        const auto store = [&](Ints left, Ints right, int64_t row) HWY_ATTR {
          const auto x = hn::BitCast(longs, left);
          const auto y = hn::BitCast(longs, right);
          uint8_t* place = to + row * kColumns + strip * kStrip;
          hn::Store(hn::BitCast(kBytes, hn::InterleaveLower(longs, x, y)), kBytes, place);
          hn::Store(hn::BitCast(kBytes, hn::InterleaveUpper(longs, x, y)), kBytes,
                    place + kColumns);
        };
        const Ints v[4] = {load(0), load(1), load(2), load(3)};
        store(hn::InterleaveLower(kInts, v[0], v[1]), hn::InterleaveLower(kInts, v[2], v[3]), 0);
        store(hn::InterleaveUpper(kInts, v[0], v[1]), hn::InterleaveUpper(kInts, v[2], v[3]), 2);
      }
    }
  }

  int64_t quads;
  const uint8_t* panels[kPanels];
};

// Brings a slice of B to the L2 cache in `steps` equal steps.
class Prefetcher {
 public:
  Prefetcher(const SliceOfB& slice, int64_t steps)
      : panel_stride_(slice.panels[1] - slice.panels[0]),
        step_(CeilDiv(slice.quads, steps)),
        next_(slice.panels[0]),
        left_(slice.quads) {}

  HWY_INLINE void Step() {
    for (int64_t i = std::min(step_, left_); i > 0; --i, --left_, next_ += kQuadBytes) {
      const uint8_t* from = next_;
      ONNXD_UNROLLED for (int panel = 0; panel < SliceOfB::kPanels;
                          ++panel, from += panel_stride_) {
        __builtin_prefetch(from, 0, 2);
        __builtin_prefetch(from + kVectorBytes, 0, 2);
      }
    }
  }

 private:
  int64_t panel_stride_;
  int64_t step_;
  const uint8_t* next_;
  int64_t left_;
};

// A batch of rows, in one slice.
struct Lists {
  const uint8_t* values;
  const uint8_t* positions;
  const int32_t* ends;
  const int32_t* last_end;
};

// Multiplies the rows by a slice of B that Separate wrote. The sums are added to those at `in`,
// unless that is null. They are laid out as [2 strips, kBatch, kStrip]. The loop must need few
// registers: if GCC keeps a bound in a vector register, each mispredicted branch costs far more.
HWY_NOINLINE void MultiplyBatch(const Lists lists, const uint8_t* weights, const int32_t* in,
                                int32_t* out, Prefetcher& ahead) {
  const auto place = [](int v) { return v / 4 * kBatch * kStrip + v % 4 * kLanes; };
  for (const int32_t* end = lists.ends; end != lists.last_end; ++end, out += kStrip) {
    Ints sums[8];
    ONNXD_UNROLLED for (int v = 0; v < 8; ++v) {
      sums[v] = in == nullptr ? hn::Zero(kInts) : hn::Load(kInts, in + place(v));
    }
    if (in != nullptr) in += kStrip;
    ahead.Step();
    for (int64_t at = end[0]; at < end[1]; at += 4) {
      const Bytes x = Broadcast4Bytes(lists.values + at);
      // One load of the four positions is 8% faster than four loads.
      uint32_t positions = 0;
      std::memcpy(&positions, lists.positions + at, 4);
      ONNXD_UNROLLED for (int strip = 0; strip < 2; ++strip) {
        Bytes lines[4];
        ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
          lines[i] =
              hn::Load(kBytes, weights + (positions >> 8 * i & 0xff) * kColumns + strip * kStrip);
          asm("" : "+v"(lines[i].raw));  // Otherwise GCC loads it once for each use.
        }
        Bytes quads[4];
        InterleaveBytes(lines, quads);
        ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
          DotAccumulate(x, hn::BitCast(kWeights, quads[v]), sums[4 * strip + v]);
        }
      }
    }
    ONNXD_UNROLLED for (int v = 0; v < 8; ++v) hn::Store(sums[v], kInts, out + place(v));
  }
}

void MultiplyColumns(const Int8Block& block, int64_t column, const Scratch& scratch) {
  const PackedInt8& b = *block.args.b;
  const int64_t end = std::min(column + kColumns, b.columns);
  HWY_ALIGN int32_t finished[kBatch * kColumns];
  for (int64_t slice = 0; slice < scratch.slices; ++slice) {
    SliceOfB(b, column, slice).Separate(scratch.weights);
    const bool is_last = slice + 1 == scratch.slices;
    Prefetcher ahead(SliceOfB(b, is_last ? column + kColumns : column, is_last ? 0 : slice + 1),
                     block.rows);
    for (int64_t first = 0; first < block.rows; first += kBatch) {
      Int8Block batch = block;
      batch.first_row += first;
      batch.rows = std::min(kBatch, block.rows - first);
      for (int64_t n = column; is_last && n < end; n += kStrip) PrefetchStrip(batch, n);
      int32_t* sums = scratch.sums + first * kColumns;
      const int32_t* ends = scratch.ends + slice * (block.rows + 1) + first;
      const int64_t list = slice * scratch.list_bytes;
      MultiplyBatch({scratch.values + list, scratch.positions + list, ends, ends + batch.rows},
                    scratch.weights, slice == 0 ? nullptr : sums, is_last ? finished : sums, ahead);
      for (int64_t n = column; is_last && n < end; n += kStrip) {
        StoreStrip(batch, n, std::min(kStrip, end - n), finished + (n - column) * kBatch);
      }
    }
  }
}

void MultiplyBlock(const Int8Block& block, uint8_t* memory, const Parallel& parallel) {
  const Scratch scratch(block.rows, block.args.b->k, memory);
  ListNonZeros(block, scratch);
  WorkMeter meter(parallel);
  for (int64_t n = 0; n < block.columns; n += kColumns) {
    MultiplyColumns(block, block.first_column + n, scratch);
    if (meter.ShouldStop(block.rows * block.args.b->k)) return;
  }
}
#else
bool CpuCanSkip() { return false; }
double SampleDensity(const Int8GemmArgs& /*args*/, uint8_t* /*memory*/) { return 1; }
void MultiplyBlock(const Int8Block& /*block*/, uint8_t* /*memory*/, const Parallel& /*parallel*/) {}
#endif

}  // namespace onnxd::simd::HWY_NAMESPACE::sparse
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {
namespace {

HWY_EXPORT_T(kCpuCanSkipInt8Zeros, sparse::CpuCanSkip);
HWY_EXPORT_T(kSampleInt8Density, sparse::SampleDensity);
HWY_EXPORT_T(kMultiplySparseInt8, sparse::MultiplyBlock);

// The time of a dot product with its two shuffles, over that of the dot product alone. Of the CPUs
// with AVX-512, only Zen 5 has four units for them; AMD's earlier ones lack VP2INTERSECT.
double InterleavingCost() {
#if HWY_ARCH_X86
  if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect")) return 1.9;
#endif
  return 3.5;
}

// The lists take up to half of the L2 cache if half of the values are zero.
int64_t MaxSparseRows(int64_t k) {
  const int64_t fitting = CacheFloats() * int64_t{sizeof(float)} / 2 / k;
  return std::clamp<int64_t>(fitting / kInt8TileRows * kInt8TileRows, kInt8TileRows, 256);
}

// The time when this share of A is not zero, over the dense kernel's. The blocks are coarser than
// that kernel's, so more threads may be left idle.
double SparseInt8Cost(const Int8GemmShape& shape, int workers, double density) {
  const Int8Partition partition = PartitionSparseInt8(shape, workers);
  const auto rows = static_cast<double>(shape.rows) / static_cast<double>(partition.row_parts);
  const auto columns = static_cast<double>(
      CeilDiv(partition.columns.units(), partition.column_parts) * kSparseInt8Columns);
  const auto slice = static_cast<double>(std::min(shape.k, sparse_int8::kSlice));
  // After the products: starting and ending a row, separating B's quads, and listing the values.
  const double block =
      rows * (columns * (InterleavingCost() * density + 20 / slice + 4 / rows) + 12);
  return block * static_cast<double>(RoundUp(partition.tasks(), partition.threads)) /
         (static_cast<double>(shape.rows) * static_cast<double>(shape.columns));
}

}  // namespace

Int8Partition PartitionSparseInt8(const Int8GemmShape& shape, int workers) {
  return {shape, MaxSparseRows(shape.k), workers, kSparseInt8Columns};
}

int64_t SparseInt8Bytes(const Int8GemmShape& shape) {
  constexpr int64_t kMaxK = 1 << 14;
  if (shape.depthwise || shape.rows < sparse_int8::kBatch || shape.k < 64 || shape.k > kMaxK ||
      shape.columns <= kInt8StripColumns || !HWY_DYNAMIC_DISPATCH_T(kCpuCanSkipInt8Zeros)()) {
    return 0;
  }
  const int64_t rows = std::min(shape.rows, MaxSparseRows(shape.k));
  return sparse_int8::Scratch(rows, shape.k, nullptr).layout.bytes();
}

bool PaysToSkipZeros(const Int8GemmArgs& args, const ColumnTerms& terms, int workers,
                     uint8_t* scratch) {
  const Int8GemmShape shape = ShapeOf(args);
  return args.b->method == Int8Method::kDots && terms.b_zeros == nullptr &&
         args.a_quantization.unsigned_zero() == 0 && SparseInt8Bytes(shape) > 0 &&
         SparseInt8Cost(shape, workers, HWY_DYNAMIC_DISPATCH_T(kSampleInt8Density)(args, scratch)) <
             0.97;
}

void MultiplySkippingZeros(const Int8Block& block, uint8_t* scratch, const Parallel& parallel) {
  HWY_DYNAMIC_DISPATCH_T(kMultiplySparseInt8)(block, scratch, parallel);
}

}  // namespace onnxd::simd
#endif
