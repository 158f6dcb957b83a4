// Partitions a GEMM into tasks, and each task into blocks that stay in cache.
#include "engine/kernels/gemm/gemm.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "engine/base/status.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/gemm/bf16.h"
#include "engine/kernels/gemm/gemm_tile.h"
#include "engine/kernels/gemm/packing.h"
#include "engine/kernels/gemm/paired.h"
#include "engine/kernels/gemm/partition.h"
#include "engine/kernels/gemm/skip_zeros.h"
#include "engine/weights/packing_scope.h"

namespace onnxd::simd {
namespace {

// The multiplications between two checks for an interruption: some tens of milliseconds.
constexpr double kMaxUncheckedWork = 1 << 30;
// The number of floats packed between two such checks.
constexpr int64_t kMaxUncheckedFloats = 1 << 24;

// The largest multiple of `unit` that splits `count` into even parts of about `most`.
int64_t EvenStep(int64_t count, int64_t most, int64_t unit) {
  if (count <= most) return count;
  return RoundUp(CeilDiv(count, CeilDiv(count, std::max(most, unit))), unit);
}

// The part of the GEMM that covers `count` steps of K from `first` on: whole segments, if there are
// several. Slices must run in order, since C carries the sums from one to the next.
GemmArgs SliceOfK(const GemmArgs& args, int64_t first, int64_t count) {
  GemmArgs slice = args;
  slice.b = args.b.Rows(first, count);
  if (args.segments.size() <= 1) {
    slice.a += first;
  } else {
    const int64_t length = args.b.k / std::ssize(args.segments);
    slice.segments = args.segments.subspan(first / length, count / length);
  }
  if (first + count < args.b.k) {
    slice.epilogue.activation = Activation();
    slice.next_b = args.b.Rows(first + count, 0).data;
  }
  if (first > 0) {
    slice.epilogue.bias = nullptr;
    slice.epilogue.residual = args.c;
    slice.epilogue.residual_stride = args.c_stride;
  }
  return slice;
}

// The length of a slice of K must be a multiple of this value.
constexpr int64_t kUnitOfK = 16;
int64_t UnitOfK(const GemmArgs& args) {
  return args.segments.size() <= 1 ? kUnitOfK : args.b.k / std::ssize(args.segments);
}

using BlockKernel = void (*)(const GemmArgs&);

// The longest slice of K: two panels take a quarter of the cache. Slicing decides where sums are
// rounded, so it must not depend on the rows or on the kernel.
int64_t MaxSliceOfK() { return std::min(CacheFloats() / 8, kMaxPanelFloats) / PanelWidth(); }

// Runs a block in slices of at most `max_k` steps of K. A longer segment is sliced in turn.
void MultiplyInSlices(const GemmArgs& args, int64_t max_k, BlockKernel kernel) {
  const int64_t k = args.b.k;
  if (k <= max_k) return kernel(args);
  const int64_t unit = UnitOfK(args);
  const int64_t step = EvenStep(k, max_k / unit * unit, unit);
  for (int64_t first = 0; first < k; first += step) {
    MultiplyInSlices(SliceOfK(args, first, std::min(step, k - first)), max_k, kernel);
  }
}

// Runs blocks of at most `max_rows` rows, each of which takes up to half the cache for A.
void MultiplyInBlocks(const GemmArgs& args, int64_t max_rows, BlockKernel kernel) {
  const int64_t max_k = MaxSliceOfK();
  const int64_t tile_rows = TileRows();
  const int64_t cached_rows = CacheFloats() / 2 / std::clamp<int64_t>(args.b.k, 1, max_k);
  const int64_t most = std::min(cached_rows, max_rows) / tile_rows * tile_rows;
  const int64_t step = EvenStep(args.rows, most, tile_rows);
  for (int64_t row = 0; row < args.rows; row += step) {
    MultiplyInSlices(args.Rows(row, std::min(step, args.rows - row)), max_k, kernel);
  }
}

// `args.segments` must not be empty.
void MultiplyDense(const GemmArgs& args) {
  const int64_t tile_rows = TileRows();
  if (args.rows <= tile_rows) return MultiplyInSlices(args, MaxSliceOfK(), MultiplyPanelByPanel);
  const int64_t cache = CacheFloats();
  const int64_t b_floats = args.b.k * args.b.columns;
  const bool b_stays_in_l1 = b_floats <= 4 << 10;
  const bool b_stays_in_l2 = b_floats <= (args.rows > 16 * tile_rows ? cache / 2 : cache / 8);
  // Going row by row prefetches A and not B, so it pays only if A is much the larger. With one
  // panel the order is the same either way, and one call can take all the tiles.
  const bool by_rows = (b_stays_in_l1 || (b_stays_in_l2 && args.rows >= 4 * args.b.columns)) &&
                       args.b.columns > PanelWidth() && args.b.format.type == WeightType::kFloat32;
  MultiplyInBlocks(args, kMaxBlockRows, by_rows ? MultiplyRowByRow : MultiplyPanelByPanel);
}

// Pairs round differently, so this is asked once for a whole GEMM. The result then does not depend
// on which thread takes which block.
bool PaysToPair(const GemmArgs& args) {
  if (!args.b.format.finite || args.b.format.type == WeightType::kRoundedPairs) return false;
  const double cost = PairedCost(args);
  return cost < 0.97 && !PaysToSkipZeros(args, cost);
}

// `args.segments` must not be empty.
void MultiplyInPairs(const GemmArgs& args) {
  const int64_t step = EvenStep(args.rows, kMaxPairedRows, 8);
  for (int64_t row = 0; row < args.rows; row += step) {
    MultiplyInSlices(args.Rows(row, std::min(step, args.rows - row)), kMaxPairedK, MultiplyPaired);
  }
}

void Multiply(const GemmArgs& args, bool pairs) {
  if (args.rows == 0 || args.b.columns == 0) return;
  static constexpr int64_t kWholeRow[] = {0};
  GemmArgs whole = args;
  if (whole.segments.empty()) whole.segments = kWholeRow;
  if (args.b.format.type == WeightType::kRoundedPairs) return MultiplyInBf16(whole);
  if (pairs) return MultiplyInPairs(whole);
  if (!PaysToSkipZeros(whole)) return MultiplyDense(whole);
  const int64_t rest = args.b.columns % (kSparsePanels * PanelWidth());
  const int64_t grouped = args.b.columns - rest;
  MultiplyInBlocks(whole.Columns(0, grouped), kMaxSparseRows, MultiplySkippingZeros);
  if (rest > 0) MultiplyDense(whole.Columns(grouped, rest));
}

PackedB PackInFormat(const MatrixB& b, WeightFormat format, float* memory, Parallel& parallel) {
  const int64_t width = PanelWidth();
  const int64_t panel_stride = b.k * format.RowFloats();
  const int64_t panel_floats = std::max<int64_t>(b.k * width, 1);
  const int64_t step = CeilDiv(kMaxUncheckedFloats, panel_floats);
  const auto pack = [&](int64_t begin, int64_t end, int) {
    for (int64_t panel = begin; panel < end; panel += step) {
      if (panel > begin && parallel.Interrupted()) return;
      MatrixB part = b;
      part.data += panel * width * b.column_stride;
      part.columns = std::min(std::min(panel + step, end) * width, b.columns) - panel * width;
      PackPanels(part, format.type, memory + panel * panel_stride);
    }
  };
  parallel.ForRanges(CeilDiv(b.columns, width), CeilDiv(1 << 14, panel_floats), pack);
  return {memory, b.k, b.columns, panel_stride, format};
}

WeightFormat FormatOf(const MatrixB& b, Parallel& parallel) {
  const bool contiguous = (b.column_stride == 1 && b.k_stride == b.columns) ||
                          (b.k_stride == 1 && b.column_stride == b.k);
  if (!contiguous) return {};
  const int64_t size = b.k * b.columns;
  return ChooseFormat({b.data, static_cast<size_t>(size)}, size, parallel);
}

// The kernel that skips zeros needs whole groups of panels, and enough rows to repay loading each
// group. The threads get such blocks if that leaves their shares even.
GemmPartition PartitionOf(const GemmArgs& args, bool pairs, int workers) {
  constexpr int64_t kLeastSparseRows = 48;
  GemmPartition::Sizes sizes = {args.rows,  args.b.k,     args.b.columns,
                                TileRows(), PanelWidth(), CacheFloats()};
  if (args.b.format.type == WeightType::kRoundedPairs) sizes.panel_width *= kBf16Panels;
  if (pairs) {
    // Each block makes its own scaled copy of the operand that is not partitioned.
    GemmPartition partition(sizes, workers);
    const int64_t least = (partition.by_rows ? 96 : 256) / partition.main.unit;
    partition.grain = std::max(partition.grain, std::min(least, partition.items() / workers));
    return partition;
  }
  if (workers == 1 || !PaysToSkipZeros(args)) return {sizes, workers};
  const int64_t group_width = kSparsePanels * PanelWidth();
  const int64_t groups = CeilDiv(sizes.columns, group_width);
  if (groups % workers == 0 || groups >= 4 * workers) sizes.panel_width = group_width;
  GemmPartition partition(sizes, workers);
  if (partition.by_rows) {
    const int64_t least = std::min(kLeastSparseRows / sizes.tile_rows, partition.items() / workers);
    partition.grain = std::max(partition.grain, least);
  }
  return partition;
}

// Runs on the calling thread, and halves a large GEMM until the parts are short enough to check for
// an interruption between them.
void GemmInterruptibly(const GemmArgs& args, bool pairs, const Parallel& parallel) {
  const int64_t columns = args.b.columns;
  const int64_t k = args.b.k;
  const int64_t width = PanelWidth();
  // A narrow panel takes as long as a full one, and reading B from memory as long as 16 rows.
  // Writing an element of C to fresh memory takes as long as 64 steps along K.
  const double work =
      static_cast<double>(args.rows + 16) * RoundUp(columns, width) * std::max<int64_t>(k, 64);
  if (work <= kMaxUncheckedWork) return Multiply(args, pairs);
  const auto run_halves = [&](int64_t size, int64_t unit, auto part) {
    const int64_t half = RoundUp(size / 2, unit);
    GemmInterruptibly(part(0, half), pairs, parallel);
    if (!parallel.Interrupted()) GemmInterruptibly(part(half, size - half), pairs, parallel);
  };
  if (args.rows > std::max(columns, TileRows()) || (args.rows > TileRows() && columns <= width)) {
    run_halves(args.rows, TileRows(), std::bind_front(&GemmArgs::Rows, &args));
  } else if (columns > width) {
    run_halves(columns, width, std::bind_front(&GemmArgs::Columns, &args));
  } else if (k > UnitOfK(args)) {
    run_halves(k, UnitOfK(args), std::bind_front(SliceOfK, std::cref(args)));
  } else {
    Multiply(args, pairs);
  }
}

}  // namespace

int64_t PackedSize(int64_t k, int64_t columns, WeightFormat format) {
  const int64_t floats = k * CeilDiv(columns, PanelWidth()) * format.RowFloats();
  return RoundUp(floats, kAlignment / sizeof(float));
}

void ZeroPackedTail(int64_t k, int64_t columns, float* memory, WeightFormat format) {
  const int64_t floats = k * CeilDiv(columns, PanelWidth()) * format.RowFloats();
  std::fill(memory + floats, memory + PackedSize(k, columns, format), 0.0f);
}

PackedB PackB(const MatrixB& b, float* memory) {
  PackPanels(b, WeightType::kFloat32, memory);
  return {memory, b.k, b.columns, b.k * PanelWidth()};
}

PackedB PackB(const MatrixB& b, float* memory, Parallel& parallel) {
  return PackInFormat(b, {}, memory, parallel);
}

absl::StatusOr<PackedWeights> PackedWeights::Pack(const MatrixB& b) {
  const auto pack = [&]() -> absl::StatusOr<PackedWeights> {
    WeightFormat format = FormatOf(b, PackingScope::Threads());
    if (PacksRoundedPairs(b.k, b.columns)) format.type = WeightType::kRoundedPairs;
    const int64_t floats = PackedSize(b.k, b.columns, format);
    const int64_t slice = EvenStep(b.k, kMaxPairedK, kUnitOfK);
    const int64_t sums = PanelSumsSize({.k = b.k, .columns = b.columns, .format = format}, slice);
    ASSIGN_OR_RETURN(const Buffer buffer, Buffer::Allocate((floats + sums) * sizeof(float)));
    auto* const data = buffer.data<float>();
    PackedWeights packed = {PackInFormat(b, format, data, PackingScope::Threads())};
    if (sums > 0) packed.sums = SumPanels(packed, slice, data + floats, PackingScope::Threads());
    RETURN_IF_ERROR(PackingScope::CheckInterrupt());
    ZeroPackedTail(b.k, b.columns, data, format);
    packed.memory = ShareWeights(buffer);
    packed.data = packed.memory.data<float>();
    if (sums > 0) packed.sums.data = packed.data + floats;
    return packed;
  };
  return PackingScope::PackOnce<PackedWeights>(b.data,
                                               {b.k, b.columns, b.k_stride, b.column_stride}, pack);
}

PackedB PackedB::Columns(int64_t first, int64_t count) const {
  const int64_t panel = first / PanelWidth();
  PackedB part = *this;
  part.data += panel * panel_stride;
  part.columns = count;
  part.sums.data += panel * sums.panel_stride;
  return part;
}

PackedB PackedB::Rows(int64_t first, int64_t count) const {
  PackedB part = {data + first * format.RowFloats(), count, columns, panel_stride, format};
  const int64_t slice = sums.slice_length;
  if (sums.data != nullptr && first % slice == 0 && count == std::min(slice, k - first)) {
    part.sums = sums;
    part.sums.data += first / slice * 2 * PanelWidth();
  }
  return part;
}

GemmArgs GemmArgs::Rows(int64_t first, int64_t count) const {
  GemmArgs part = *this;
  part.rows = count;
  if (row_offsets != nullptr) {
    part.row_offsets += first;
  } else {
    part.a += first * a_stride;
  }
  part.c += first * c_stride;
  if (epilogue.residual != nullptr) part.epilogue.residual += first * epilogue.residual_stride;
  return part;
}

GemmArgs GemmArgs::Columns(int64_t first, int64_t count) const {
  GemmArgs part = *this;
  part.b = b.Columns(first, count);
  part.c += first;
  if (epilogue.bias != nullptr) part.epilogue.bias += first;
  if (epilogue.residual != nullptr) part.epilogue.residual += first;
  return part;
}

void Gemm(const GemmArgs& args) { Multiply(args, PaysToPair(args)); }

void Gemm(const GemmArgs& args, Parallel& parallel) {
  if (!IsWorthSplitting(args.rows, args.b.k, args.b.columns)) return Gemm(args);
  const bool pairs = PaysToPair(args);
  const GemmPartition partition = PartitionOf(args, pairs, parallel.workers());
  // Each range may be too short to check for interruption itself, even though the whole GEMM is
  // long.
  const bool is_long = static_cast<double>(args.rows) * args.b.columns * args.b.k > 1 << 26;
  ForShares(parallel, partition.items(), partition.grain, [&](int64_t begin, int64_t end, int) {
    while (begin < end && !(is_long && parallel.Interrupted())) {
      const int64_t stop = std::min(end, partition.BandEnd(begin));
      const GemmBlockRange block = partition.Block(std::exchange(begin, stop), stop);
      GemmInterruptibly(
          args.Rows(block.first_row, block.rows).Columns(block.first_column, block.columns), pairs,
          parallel);
    }
  });
}

}  // namespace onnxd::simd
