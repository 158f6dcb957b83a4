// Partitions the block-quantized matmul into tasks.
#include "engine/kernels/nbits/nbits.h"

#include <algorithm>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/nbits/tiles.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {
namespace {

// The multiplications in the smallest task: a few microseconds.
constexpr int64_t kMinTaskWork = 1 << 18;
// The elements of C that are computed before their activation is applied, and stay in cache.
constexpr int64_t kSweepFloats = 8 << 10;

// The rows that are multiplied by one panel after another. They take up to half of the cache.
int64_t BandRows(const NBitsArgs& args) {
  const int64_t tile = NBitsTileRows();
  const int64_t row_floats =
      args.quantizes_a ? Int8Group::CountInRow(*args.b) * sizeof(Int8Group) / sizeof(float)
                       : std::min(args.b->k, kNBitsSlice);
  const int64_t most = std::clamp<int64_t>(CacheFloats() / 2 / row_floats, 2 * tile, 256);
  return RoundUp(CeilDiv(args.rows, CeilDiv(args.rows, most)), tile);
}

void QuantizeA(const NBitsArgs& args, Int8Group* groups, Parallel& parallel) {
  const int64_t tile = NBitsTileRows();
  const auto quantize = [&](int64_t begin, int64_t end, int) {
    QuantizeRows(args, begin * tile, std::min(end * tile, args.rows) - begin * tile, groups);
  };
  ForShares(parallel, CeilDiv(args.rows, tile), CeilDiv(8 << 10, tile * args.b->k), quantize);
}

}  // namespace

int64_t NBitsScratchBytes(const NBitsShape& shape, int64_t rows, bool quantizes_a, int workers) {
  if (quantizes_a) return MultiplySizes(rows, Int8Group::CountInRow(shape) * sizeof(Int8Group));
  return rows > kMaxRowsWithoutScratch ? workers * DequantizedFloats() * sizeof(float) : 0;
}

void NBitsGemm(const NBitsArgs& args, std::byte* scratch, Parallel& parallel) {
  if (args.rows == 0) return;
  auto* const groups = reinterpret_cast<Int8Group*>(scratch);
  if (args.quantizes_a) QuantizeA(args, groups, parallel);

  const int64_t width = PanelWidth();
  const int64_t columns = args.b->columns;
  const int64_t panels = CeilDiv(columns, width);
  const int64_t band_rows = std::min(args.rows, BandRows(args));
  // Reading a weight costs as much as using it for a few rows.
  const int64_t panel_work = (band_rows + 3) * width * args.b->k;
  const int64_t most_panels = RoundUp(CeilDiv(kSweepFloats, band_rows * width), 2);
  // An item is one panel of one band of rows.
  const auto multiply = [&](int64_t item, int64_t end, int worker) {
    WorkMeter meter(parallel);
    while (item < end) {
      const int64_t row = item / panels * band_rows;
      const int64_t panel = item % panels;
      const int64_t count = std::min({end - item, panels - panel, most_panels});
      const NBitsBlock block = {args, row, std::min(band_rows, args.rows - row), panel,
                                panel + count};
      if (args.quantizes_a) {
        MultiplyInt8Rows(block, groups);
      } else {
        const int64_t own = args.rows > kMaxRowsWithoutScratch ? worker * DequantizedFloats() : 0;
        MultiplyFloatRows(block, reinterpret_cast<float*>(scratch) + own);
      }
      if (!args.activation.is_none()) {
        ActivateRows(args.activation, args.c + row * columns + panel * width, block.rows,
                     std::min(count * width, columns - panel * width), columns);
      }
      item += count;
      if (meter.ShouldStop(count * panel_work / 64)) return;
    }
  };
  // Each range restarts the prefetching, so a thread's share is cut only into long ranges.
  const int64_t items = CeilDiv(args.rows, band_rows) * panels;
  const int64_t least = CeilDiv(kMinTaskWork, panel_work);
  const int64_t grain = std::min(8 * least, std::max(least, items / parallel.workers()));
  ForShares(parallel, items, grain, multiply);
}

}  // namespace onnxd::simd
