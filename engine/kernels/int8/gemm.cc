#include "engine/kernels/int8/gemm.h"

#include <algorithm>
#include <atomic>

#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/int8/interleaved_depthwise.h"
#include "engine/kernels/int8/partition.h"
#include "engine/kernels/int8/tile.h"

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

Int8GemmShape ShapeOf(const Int8GemmArgs& args) {
  return {args.rows, args.b->k, args.b->columns, args.b->depthwise};
}

// The size of one thread's copy of a block's rows.
int64_t StagedBytes(const Int8GemmShape& shape) {
  const int64_t width = shape.a_width();
  return std::min(MaxBlockRows(width), RoundUp(shape.rows, kInt8TileRows)) * StagedStride(width);
}

// The size of that staged copy, plus space for its high bits.
int64_t ThreadBytes(const Int8GemmShape& shape) {
  return StagedBytes(shape) * (1 + sizeof(HighBits) / 4);
}

int64_t TermBytes(int64_t columns) { return (4 * 4 + 1) * RoundUp(columns, kInt8StripColumns); }

template <typename T, typename To, typename Function>
void FillColumns(PerColumn<T> from, T otherwise, int64_t columns, To* to, Function function) {
  if (from.varies) {
    std::transform(from.data, from.data + columns, to, function);
  } else {
    std::fill_n(to, columns, function(from.data == nullptr ? otherwise : *from.data));
  }
  std::fill(to + columns, to + RoundUp(columns, kInt8StripColumns), To{0});
}

ColumnTerms ComputeTerms(const Int8GemmArgs& args, std::byte* memory) {
  const PackedInt8& b = *args.b;
  const Int8Epilogue& epilogue = args.epilogue;
  const int64_t columns = b.columns;
  const int64_t padded = RoundUp(columns, kInt8StripColumns);
  auto* ints = reinterpret_cast<int32_t*>(memory);
  auto* floats = reinterpret_cast<float*>(ints + 2 * padded);
  auto* padding = reinterpret_cast<uint8_t*>(floats + 2 * padded);
  ColumnTerms terms = {ints, ints + padded, floats, floats + padded, padding};
  if (b.depthwise) std::fill_n(padding, columns, args.a_quantization.zero_point);

  const uint8_t flip = b.was_signed ? 0 : 0x80;
  FillColumns<uint8_t>(args.b_zeros, 0, columns, terms.b_zeros,
                       [flip](uint8_t zero) { return static_cast<int8_t>(zero ^ flip); });
  FillColumns(epilogue.int_bias, 0, columns, terms.offsets, std::identity());
  // sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - k * zb)
  const uint32_t a_zero = args.a_quantization.unsigned_zero();
  const uint32_t k = b.k;
  const int32_t* sums = b.column_sums.data();
  int32_t any_zero = 0;
  for (int64_t n = 0; n < columns; ++n) {
    terms.offsets[n] -= a_zero * (sums[n] - k * terms.b_zeros[n]);
    any_zero |= terms.b_zeros[n];
  }
  if (any_zero == 0) terms.b_zeros = nullptr;

  const float a_scale = args.a_quantization.scale;
  const float step = epilogue.type == DType::kFloat32 ? 1
                     : epilogue.addend != nullptr     ? epilogue.product.scale
                                                      : epilogue.output.scale;
  FillColumns(epilogue.b_scales, 1.0f, columns, terms.scales,
              [=](float b_scale) { return a_scale * b_scale / step; });
  FillColumns(epilogue.bias, 0.0f, columns, terms.biases, [=](float bias) { return bias / step; });
  return terms;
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
  return TermBytes(shape.columns) + partition.threads * ThreadBytes(shape);
}

void Int8Gemm(const Int8GemmArgs& args, std::byte* scratch, Parallel& parallel) {
  const PackedInt8& b = *args.b;
  if (args.rows == 0 || b.columns == 0) return;
  const ColumnTerms terms = ComputeTerms(args, scratch);
  if (CanInterleaveDepthwise(args, terms)) return RunInterleavedDepthwise(args, terms, parallel);
  auto* staging = reinterpret_cast<uint8_t*>(scratch + TermBytes(b.columns));
  const Int8GemmShape shape = ShapeOf(args);
  const Int8Partition partition(shape, MaxBlockRows(shape.a_width()), parallel.workers());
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
    (b.depthwise ? StageTaps : StageRows)(block, staging + slot * ThreadBytes(shape));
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
