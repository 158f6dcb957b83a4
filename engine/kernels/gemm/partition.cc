#include "engine/kernels/gemm/partition.h"

#include <algorithm>
#include <cmath>

#include "engine/base/memory.h"

namespace onnxd::simd {
namespace {

// The number of multiplications in the smallest task: a few microseconds.
constexpr double kMinTaskWork = 1 << 17;

// Reading a weight costs as much as using it for a few rows.
double WorkOf(int64_t rows, int64_t k, int64_t columns) {
  return static_cast<double>(rows + 3) * static_cast<double>(columns) * static_cast<double>(k);
}

// The time of the busiest thread for each step along K, in multiplications.
double BlockCost(GemmAxis main, GemmAxis other, int64_t bands, int64_t threads) {
  // Loading an element of A or B from a shared cache takes as long as about 8 multiplications.
  constexpr double kFetchCost = 8;
  const auto extent = [](GemmAxis axis, int64_t parts) {
    return static_cast<double>(std::min(axis.size, CeilDiv(axis.units(), parts) * axis.unit));
  };
  const double length = extent(main, threads / bands);
  const double width = extent(other, bands);
  return length * width + kFetchCost * (length + width);
}

}  // namespace

int64_t GemmAxis::Start(int64_t part, int64_t parts) const {
  return std::min(size, (units() / parts * part + std::min(part, units() % parts)) * unit);
}

int64_t ChooseBands(GemmAxis main, GemmAxis other, int64_t threads) {
  if (threads <= 2) return 1;
  // Without bands a thread finds its part of the previous node's output in its own cache, so bands
  // must cut the cost by at least 1/8.
  double best_cost = BlockCost(main, other, 1, threads) * 7 / 8;
  int64_t best = 1;
  const int64_t most = std::min(threads, other.units());
  for (int64_t bands = 1; bands < most;) {
    bands = std::min(most, bands + CeilDiv(bands, 3));
    // As many bands as the threads can fill with the same number of threads in each.
    const int64_t filled = std::min(most, threads / (threads / bands));
    if (const double cost = BlockCost(main, other, filled, threads); cost < best_cost) {
      best_cost = cost;
      best = filled;
    }
    bands = filled;
  }
  return best;
}

bool IsWorthSplitting(int64_t rows, int64_t k, int64_t columns) {
  return rows > 0 && WorkOf(rows, k, columns) >= 2 * kMinTaskWork;
}

GemmPartition::GemmPartition(const Sizes& sizes, int workers) {
  const double tasks = std::max(WorkOf(sizes.rows, sizes.k, sizes.columns) / kMinTaskWork, 1.0);
  // Every task reads all of the operand that is not partitioned. Splitting by rows is cheaper,
  // since a worker reads rows that it wrote itself, provided there are enough rows to hide the
  // latency of loading B.
  const int64_t enough_rows = 8 * sizes.tile_rows;
  by_rows = sizes.rows >= std::min(sizes.columns, enough_rows * workers);
  const GemmAxis rows = {sizes.rows, sizes.tile_rows};
  // The kernels for one or two rows take several panels at once.
  const GemmAxis columns = {sizes.columns, sizes.panel_width * (sizes.rows <= 2 ? 4 : 1)};
  main = by_rows ? rows : columns;
  other = by_rows ? columns : rows;
  bands = ChooseBands(main, other, static_cast<int64_t>(std::min<double>(tasks, workers)));

  const bool b_stays_cached = sizes.columns * sizes.k <= sizes.cache_floats / 2;
  const int64_t least_for_b = by_rows && !b_stays_cached ? enough_rows / main.unit : 1;
  const auto smallest_task = static_cast<int64_t>(std::ceil(static_cast<double>(items()) / tasks));
  // A thread's slice is subdivided only into ranges that are long compared with the cost of
  // claiming one.
  const int64_t whole_share = std::max(smallest_task, items() / workers);
  grain = std::min(std::max(8 * smallest_task, least_for_b), whole_share);
}

GemmBlockRange GemmPartition::Block(int64_t begin, int64_t end) const {
  const int64_t band = begin / main.units();
  const int64_t first = begin % main.units() * main.unit;
  const int64_t length = std::min(main.size - first, (end - begin) * main.unit);
  const int64_t band_start = other.Start(band, bands);
  const int64_t width = other.Start(band + 1, bands) - band_start;
  return by_rows ? GemmBlockRange{first, length, band_start, width}
                 : GemmBlockRange{band_start, width, first, length};
}

}  // namespace onnxd::simd
