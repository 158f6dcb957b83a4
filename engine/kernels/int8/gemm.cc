#include "engine/kernels/int8/gemm.h"

#include <algorithm>
#include <atomic>

#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/int8/interleaved_depthwise.h"
#include "engine/kernels/int8/partition.h"
#include "engine/kernels/int8/skip_zeros.h"
#include "engine/kernels/int8/tile.h"
#include "engine/kernels/int8/winograd.h"

namespace onnxd::simd {
namespace {

// The multiplications between two checks for an interruption: some tens of milliseconds at most.
constexpr int64_t kMaxUncheckedWork = int64_t{1} << 30;
// A smaller GEMM never checks for interruption.
constexpr double kMinCheckedWork = 1e8;

// An odd number of cache lines, so that the rows of a block do not compete for the same cache sets.
int64_t StagedStride(int64_t a_width) {
  return (CeilDiv(a_width + kInt8StripColumns, kAlignment) | 1) * kAlignment;
}

// A block of A takes up to half of the L2 cache.
int64_t MaxBlockRows(int64_t a_width) {
  const int64_t fitting = CacheFloats() * int64_t{sizeof(float)} / 2 / StagedStride(a_width);
  return std::clamp(fitting / kInt8TileRows * kInt8TileRows, kInt8TileRows, kInt8MaxBlockRows);
}

// The size of one thread's copy of a block's rows.
int64_t StagedBytes(const Int8GemmShape& shape) {
  const int64_t width = shape.a_width();
  return std::min(MaxBlockRows(width), RoundUp(shape.rows, kInt8TileRows)) * StagedStride(width);
}

// The size of that staged copy, plus space for its high bits or its widened values.
int64_t ThreadBytes(const Int8GemmShape& shape) {
  return std::max<int64_t>(StagedBytes(shape) * (1 + sizeof(HighBits) / 4), SparseInt8Bytes(shape));
}

void StageTaps(Int8Block& block, uint8_t* staging) {
  auto* taps = reinterpret_cast<const uint8_t**>(staging);
  const int64_t stride = RoundUp(block.rows, kInt8TileRows);
  std::fill_n(taps, block.args.b->k * stride, block.terms.padding);
  block.args.locate(block.first_row, block.rows, taps, stride);
  block.taps = taps;
}

// Points the block at its rows of A, which are copied unless the kernel can read them in place.
void StageRows(Int8Block& block, uint8_t* staging) {
  const Int8GemmArgs& args = block.args;
  const int64_t width = args.b->k;
  const int64_t stride = StagedStride(width);
  const uint8_t flip = args.a_quantization.flip();
  if (args.gather) args.gather(block.first_row, block.rows, staging, stride);
  block.a = args.gather ? staging : args.a + block.first_row * args.a_stride;
  block.a_stride = args.gather ? stride : args.a_stride;
  const bool has_slack = args.gather || width % 4 == 0;
  if (args.b->splits_a) {
    auto* found = reinterpret_cast<HighBits*>(staging + StagedBytes(ShapeOf(args)));
    block.high_bits = {found, found + SplitHighBits(block, width, flip, staging, stride, found)};
  } else if (flip == 0 && has_slack) {
    return;
  } else {
    for (int64_t r = 0; r < block.rows; ++r) {
      const uint8_t* row = block.a + r * block.a_stride;
      std::transform(row, row + width, staging + r * stride, [=](uint8_t x) { return x ^ flip; });
    }
  }
  block.a = staging;
  block.a_stride = stride;
}

void StageDense(Int8Block& block, uint8_t* staging) {
  const PackedInt8& b = *block.args.b;
  (b.depthwise ? StageTaps : StageRows)(block, staging);
  if (!b.widened) return;
  auto* wide = reinterpret_cast<int16_t*>(staging + StagedBytes(ShapeOf(block.args)));
  block.wide = wide;
  block.wide_stride = StagedStride(2 * b.k) / 2;
  WidenRows(block, wide, block.wide_stride);
}

// Multiplies a staged block, a few strips at a time so that an interruption is noticed.
void MultiplyInterruptibly(Int8Block& block, const Parallel& parallel) {
  // Reading B from memory takes as long as 16 rows.
  const int64_t strip_work = (block.rows + 16) * kInt8StripColumns * (block.args.b->k + 32);
  const int64_t step = CeilDiv(kMaxUncheckedWork, strip_work) * kInt8StripColumns;
  const int64_t end = block.first_column + block.columns;
  do {
    block.columns = std::min(step, end - block.first_column);
    MultiplyInt8Block(block);
    block.first_column += block.columns;
  } while (block.first_column < end && !parallel.Interrupted());
}

}  // namespace

int64_t Int8GemmScratchBytes(const Int8GemmShape& shape, int workers) {
  if (shape.rows == 0 || shape.columns == 0) return 0;
  const Int8Partition partition(shape, MaxBlockRows(shape.a_width()), workers);
  return TermBytes(shape.columns) +
         std::max(partition.threads * ThreadBytes(shape), Int8WinogradScratchBytes(shape, workers));
}

void Int8Gemm(const Int8GemmArgs& args, std::byte* scratch, Parallel& parallel) {
  const PackedInt8& b = *args.b;
  if (args.rows == 0 || b.columns == 0) return;
  const ColumnTerms terms = ComputeTerms(args, scratch);
  if (CanInterleaveDepthwise(args, terms)) return RunInterleavedDepthwise(args, terms, parallel);
  if (PaysToRunWinograd(args, terms, parallel.workers())) {
    return RunInt8Winograd(args, terms, scratch + TermBytes(b.columns), parallel);
  }
  auto* staging = reinterpret_cast<uint8_t*>(scratch + TermBytes(b.columns));
  const Int8GemmShape shape = ShapeOf(args);
  const int workers = parallel.workers();
  const bool skips_zeros = PaysToSkipZeros(args, terms, workers, staging);
  const Int8Partition partition =
      skips_zeros ? PartitionSparseInt8(shape, workers)
                  : Int8Partition(shape, MaxBlockRows(shape.a_width()), workers);
  const bool is_long = static_cast<double>(args.rows) * b.columns * (b.k + 32) > kMinCheckedWork;

  // `slot` picks the thread's scratch memory.
  const auto multiply = [&](int64_t task, int64_t slot) {
    if (is_long && parallel.Interrupted()) return;
    const GemmBlockRange range = partition.Block(task);
    Int8Block block = {.args = args,
                       .terms = terms,
                       .first_row = range.first_row,
                       .rows = range.rows,
                       .first_column = range.first_column,
                       .columns = range.columns};
    uint8_t* memory = staging + slot * ThreadBytes(shape);
    if (skips_zeros) return MultiplySkippingZeros(block, memory, parallel);
    StageDense(block, memory);
    MultiplyInterruptibly(block, parallel);
  };
  if (partition.threads == 1) return Serial().For(partition.tasks(), multiply);
  if (partition.threads == parallel.workers()) return parallel.For(partition.tasks(), multiply);
  // Any worker may pick up a task, so scratch slots belong to tasks, not workers. Each task claims
  // blocks until none is left.
  std::atomic<int64_t> next = 0;
  parallel.For(partition.threads, [&](int64_t slot, int) {
    for (int64_t task = next++; task < partition.tasks(); task = next++) multiply(task, slot);
  });
}

}  // namespace onnxd::simd
