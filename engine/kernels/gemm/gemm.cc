// Cuts a product into tasks, and each task into blocks that stay in cache.
#include "engine/kernels/gemm/gemm.h"

#include <algorithm>
#include <cmath>

#include "engine/base/status.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/gemm/gemm_tile.h"

namespace onnxd::simd {
namespace {

// Multiplications in a task: a few microseconds at least, and some tens of milliseconds at most, so
// that an interruption is seen.
constexpr double kLeastTaskWork = 1 << 17;
constexpr double kMostTaskWork = 1 << 30;

// The largest multiple of `unit` that cuts `count` into even parts of about `most`.
int64_t EvenStep(int64_t count, int64_t most, int64_t unit) {
  if (count <= most) return count;
  return RoundUp(CeilDiv(count, CeilDiv(count, std::max(most, unit))), unit);
}

// Runs the rows of `args` over its depth, at most `most_depth` of it at a time. C carries the sums
// from one slice to the next.
void MultiplyInSlices(const GemmArgs& args, int64_t most_depth) {
  const int64_t depth = args.b.depth;
  if (depth <= most_depth) return MultiplyBlock({args, false});
  const int64_t segments = std::ssize(args.segments);
  const int64_t length = depth / segments;
  const int64_t step = EvenStep(depth, most_depth, segments == 1 ? 16 : length);
  GemmArgs slice = args;
  for (int64_t first = 0; first < depth; first += step) {
    const int64_t count = std::min(step, depth - first);
    slice.b = args.b.Depths(first, count);
    if (segments == 1) {
      slice.a = args.a + first;
    } else {
      slice.segments = args.segments.subspan(first / length, count / length);
    }
    slice.epilogue.activation = first + count == depth ? args.epilogue.activation : Activation();
    MultiplyBlock({slice, false});
    slice.epilogue.bias = nullptr;
    slice.epilogue.residual = args.c;
    slice.epilogue.residual_stride = args.c_stride;
  }
}

}  // namespace

int64_t PackedSize(int64_t depth, int64_t columns) {
  return RoundUp(depth * RoundUp(columns, PanelWidth()), kAlignment / sizeof(float));
}

PackedB PackB(const MatrixB& b, float* memory) {
  PackPanels(b, memory);
  return {memory, b.depth, b.columns, b.depth * PanelWidth()};
}

PackedB PackB(const MatrixB& b, float* memory, Parallel& parallel) {
  const int64_t width = PanelWidth();
  const int64_t grain = CeilDiv(1 << 14, std::max<int64_t>(b.depth * width, 1));
  parallel.ForRanges(CeilDiv(b.columns, width), grain, [&](int64_t begin, int64_t end, int) {
    MatrixB part = b;
    part.data += begin * width * b.column_stride;
    part.columns = std::min(end * width, b.columns) - begin * width;
    PackPanels(part, memory + begin * width * b.depth);
  });
  return {memory, b.depth, b.columns, b.depth * width};
}

absl::StatusOr<PackedWeights> PackedWeights::Pack(const MatrixB& b) {
  ASSIGN_OR_RETURN(Buffer buffer, Buffer::Allocate(PackedSize(b.depth, b.columns) * sizeof(float)));
  return PackedWeights{PackB(b, buffer.data<float>()), std::move(buffer)};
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

void Gemm(const GemmArgs& args) {
  if (args.rows == 0 || args.b.columns == 0) return;
  static constexpr int64_t kWholeRow[] = {0};
  GemmArgs whole = args;
  if (whole.segments.empty()) whole.segments = kWholeRow;

  const int64_t cache = CacheFloats();
  const int64_t depth = std::max<int64_t>(args.b.depth, 1);
  const int64_t tile_rows = TileRows();
  if (args.rows <= tile_rows) return MultiplyBlock({whole, false});
  if (depth * args.b.columns <= (args.rows > 16 * tile_rows ? cache / 2 : cache / 8)) {
    const int64_t step = EvenStep(args.rows, kMostBlockRows, tile_rows);
    // With one panel the order is the same either way, and one call can take all the tiles.
    const bool has_panels = args.b.columns > PanelWidth();
    for (int64_t row = 0; row < args.rows; row += step) {
      MultiplyBlock({whole.Rows(row, std::min(step, args.rows - row)), has_panels});
    }
    return;
  }
  // A block of A takes up to half the cache, and two panels of B a quarter.
  const int64_t most_depth = std::min(depth, cache / 8 / PanelWidth());
  const int64_t step =
      EvenStep(args.rows, std::min(cache / 2 / most_depth, kMostBlockRows), tile_rows);
  for (int64_t row = 0; row < args.rows; row += step) {
    MultiplyInSlices(whole.Rows(row, std::min(step, args.rows - row)), most_depth);
  }
}

void Gemm(const GemmArgs& args, Parallel& parallel) {
  const int64_t columns = args.b.columns;
  // Reading a weight costs as much as using it for a few rows.
  const double work = static_cast<double>(args.rows + 3) * columns * args.b.depth;
  if (work < 2 * kLeastTaskWork || args.rows == 0) return Gemm(args);

  // Every task reads the whole of the operand that is not cut. Rows that a worker wrote itself are
  // the cheaper to read, as long as they are enough to hide the fetching of B.
  const int64_t enough_rows = 8 * TileRows();
  const bool by_rows = args.rows >= std::min(columns, enough_rows * parallel.workers());
  const int64_t size = by_rows ? args.rows : columns;
  const int64_t unit = by_rows ? TileRows() : PanelWidth() * (args.rows <= 2 ? 4 : 1);
  const int64_t units = CeilDiv(size, unit);
  const auto run = [&](int64_t begin, int64_t end) {
    const int64_t count = std::min(size, end * unit) - begin * unit;
    Gemm(by_rows ? args.Rows(begin * unit, count) : args.Columns(begin * unit, count));
  };
  // A narrow panel takes about as long as a full one.
  const double padded_work = work / columns * RoundUp(columns, PanelWidth());
  const int64_t most_units =
      std::max<int64_t>(std::llround(units * kMostTaskWork / padded_work), 8);
  const bool b_stays_cached = columns * args.b.depth <= CacheFloats() / 2;
  const int64_t least_for_b = by_rows && !b_stays_cached ? enough_rows / unit : 1;
  const auto grain = static_cast<int64_t>(std::ceil(units * kLeastTaskWork / work));
  // A share is cut further only into ranges that are long beside the cost of taking one.
  const int64_t whole_share = std::max(grain, units / parallel.workers());
  ForShares(parallel, units, std::min(std::max(8 * grain, least_for_b), whole_share),
            [&](int64_t begin, int64_t end, int) {
              for (; end - begin > 2 * most_units; begin += most_units) {
                run(begin, begin + most_units);
                if (parallel.Interrupted()) return;
              }
              run(begin, end);
            });
}

}  // namespace onnxd::simd
