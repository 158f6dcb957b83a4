#include "engine/kernels/int8/winograd.h"

#include <algorithm>
#include <cstring>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/row_tiles.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/gemm/partition.h"

#ifndef ONNXD_KERNELS_INT8_WINOGRAD_ONCE_
#define ONNXD_KERNELS_INT8_WINOGRAD_ONCE_
namespace onnxd::simd::int8_winograd {

constexpr int64_t kMaxBlockTiles = 25;
// The products take 4 or 5 tiles at once, so they may run past the end of a block.
constexpr int64_t kPaddedTiles = kMaxBlockTiles + 3;
// The neighbouring tiles that go through the epilogue together.
constexpr int64_t kRunTiles = 7;

// The strides of points are odd numbers of cache lines, which spreads them over the cache's sets.
struct Scratch {
  static constexpr int64_t kProductStride = kPaddedTiles * kInt8StripColumns + 16;

  Scratch(int64_t channels, std::byte* memory)
      : tile_stride(RoundUp(channels, 32)),
        point_stride((kPaddedTiles * tile_stride) | 32),
        layout(memory),
        padding(layout.Take<uint8_t>(channels)),
        inputs(layout.Take<int16_t>(kWinogradPoints * point_stride)),
        products(layout.Take<int32_t>(kWinogradPoints * kProductStride)),
        sums(layout.Take<int32_t>(16 * kRunTiles * kInt8StripColumns)) {}

  int64_t tile_stride;
  int64_t point_stride;
  ScratchLayout layout;
  // A pixel of A's zero point.
  uint8_t* padding;
  // [points, tiles, channels]
  int16_t* inputs;
  // [points, tiles, a strip]
  int32_t* products;
  // [4 lines, a run's pixels, a strip]
  int32_t* sums;
};

// The position of a tile's first output.
struct Tile {
  Tile(const Int8GemmArgs& args, int64_t index) {
    const int64_t across = CeilDiv(args.axes[1].output, 4);
    const int64_t down = CeilDiv(args.axes[0].output, 4);
    image = index / across / down;
    line = index / across % down * 4;
    pixel = index % across * 4;
  }

  int64_t image;
  int64_t line;
  int64_t pixel;
};

// Each task is a block of tiles. With more workers than blocks, the columns are split too.
struct Partition {
  Partition(const Int8GemmShape& shape, int workers)
      : tiles{shape.winograd_tiles, 1}, columns{shape.columns, kInt8StripColumns} {
    const int64_t least = CeilDiv(tiles.size, kMaxBlockTiles);
    blocks = std::max(least, std::min(RoundUp(least, workers), tiles.size / 12));
    column_parts = std::clamp<int64_t>(workers / blocks, 1, columns.units());
  }

  int64_t tasks() const { return blocks * column_parts; }

  // A block's rows are its tiles.
  GemmBlockRange Block(int64_t task) const {
    const int64_t first = tiles.Start(task / column_parts, blocks);
    const int64_t column = columns.Start(task % column_parts, column_parts);
    return {first, tiles.Start(task / column_parts + 1, blocks) - first, column,
            columns.Start(task % column_parts + 1, column_parts) - column};
  }

  GemmAxis tiles;
  GemmAxis columns;
  int64_t blocks;
  int64_t column_parts;
};

inline Int8GemmShape ShapeWithTiles(const Int8GemmArgs& args) {
  const int64_t height = args.axes[0].output;
  const int64_t width = args.axes[1].output;
  return {args.rows, args.b->k, args.b->columns, false,
          CountWinogradTiles(args.rows / (height * width), height, width)};
}

}  // namespace onnxd::simd::int8_winograd
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/winograd.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::winograd_in_int8 {

using namespace int8;
using namespace int8_winograd;

HWY_INLINE void TransformInputs(const Shorts (&d)[6], Shorts (&out)[6]) {
  const Shorts even = hn::Sub(d[4], hn::ShiftLeft<2>(d[2]));
  const Shorts odd = hn::Sub(d[3], hn::ShiftLeft<2>(d[1]));
  const Shorts outer = hn::Sub(d[4], d[2]);
  const Shorts inner = hn::ShiftLeft<1>(hn::Sub(d[3], d[1]));
  out[0] = hn::Add(hn::ShiftLeft<2>(hn::Sub(d[0], d[2])), outer);
  out[1] = hn::Add(even, odd);
  out[2] = hn::Sub(even, odd);
  out[3] = hn::Add(outer, inner);
  out[4] = hn::Sub(outer, inner);
  out[5] = hn::Sub(hn::Sub(d[5], d[3]), hn::Add(inner, inner));
}

HWY_INLINE void TransformProducts(const Ints (&m)[6], Ints (&out)[4]) {
  const Ints near_sum = hn::Add(m[1], m[2]);
  const Ints near_gap = hn::Sub(m[1], m[2]);
  const Ints far_sum = hn::Add(m[3], m[4]);
  const Ints far_gap = hn::ShiftLeft<1>(hn::Sub(m[3], m[4]));
  out[0] = hn::Add(hn::Add(m[0], near_sum), far_sum);
  out[1] = hn::Add(near_gap, far_gap);
  out[2] = hn::Add(near_sum, hn::ShiftLeft<2>(far_sum));
  out[3] = hn::Add(near_gap, hn::ShiftLeft<2>(hn::Add(far_gap, m[5])));
}

void TransformInputTile(const Int8GemmArgs& args, const Tile& tile, const Scratch& scratch,
                        int16_t* to) {
  const WindowAxis& y = args.axes[0];
  const WindowAxis& x = args.axes[1];
  const uint8_t* pixels[6][6];
  for (int i = 0; i < 6; ++i) {
    const int64_t row = y.start(tile.line) + i;
    ONNXD_UNROLLED for (int j = 0; j < 6; ++j) {
      const int64_t column = x.start(tile.pixel) + j;
      const bool inside = row >= 0 && row < y.input && column >= 0 && column < x.input;
      pixels[j][i] =
          inside ? args.a + ((tile.image * y.input + row) * x.input + column) * args.a_stride
                 : scratch.padding;
    }
  }
  const hn::Rebind<uint8_t, decltype(kShorts)> few_bytes;
  const Shorts flip = hn::Set(kShorts, args.a_quantization.flip());
  const int64_t channels = args.b->k / 9;
  const int64_t point_stride = scratch.point_stride;
  for (int64_t c = 0; c < channels; c += 2 * kLanes) {
    Shorts down[6][6];
    ONNXD_ROLLED for (int j = 0; j < 6; ++j) {
      Shorts d[6];
      ONNXD_UNROLLED for (int i = 0; i < 6; ++i) {
        const uint8_t* from = pixels[j][i] + c;
        d[i] =
            hn::Xor(flip, hn::PromoteTo(kShorts, HWY_LIKELY(c + 2 * kLanes <= channels)
                                                     ? hn::LoadU(few_bytes, from)
                                                     : hn::LoadN(few_bytes, from, channels - c)));
      }
      TransformInputs(d, down[j]);
    }
    int16_t* point = to + c;
    ONNXD_ROLLED for (int i = 0; i < 6; ++i) {
      Shorts points[6];
      TransformInputs({down[0][i], down[1][i], down[2][i], down[3][i], down[4][i], down[5][i]},
                      points);
      ONNXD_UNROLLED for (int j = 0; j < 6; ++j, point += point_stride)
          hn::Store(points[j], kShorts, point);
    }
  }
}

// The columns whose sums are in registers at once.
constexpr int kVectors = HWY_TARGET <= HWY_AVX3 || kLanes == 4 ? 4 : 2;
constexpr int64_t kPairValues = 2 * kWinogradGroupColumns;

struct PointProduct {
  const int16_t* inputs;
  int64_t tile_stride;
  const int16_t* weights;
  int64_t pairs;
  int32_t* out;
  // Each step prefetches a little of the next point's weights.
  const int16_t* ahead;
  int64_t ahead_step;
};

template <bool kHasDots, int kTiles>
HWY_NOINLINE void MultiplyTiles(PointProduct& product) {
  Ints sums[kTiles][kVectors];
  ONNXD_UNROLLED for (auto& of_tile : sums) {
    ONNXD_UNROLLED for (Ints& sum : of_tile) sum = hn::Zero(kInts);
  }
  const PointProduct p = product;
  const int16_t* ahead = p.ahead;
  for (int64_t pair = 0; pair < p.pairs; ++pair, ahead += p.ahead_step) {
    Shorts weights[kVectors];
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const int64_t at = v * 2 * kLanes;
      weights[v] = hn::Load(kShorts, p.weights + (at / kPairValues * p.pairs + pair) * kPairValues +
                                         at % kPairValues);
    }
    hwy::Prefetch(ahead);
    ONNXD_UNROLLED for (int t = 0; t < kTiles; ++t) {
      const Shorts x = hn::BitCast(kShorts, Broadcast4Bytes(reinterpret_cast<const uint8_t*>(
                                                p.inputs + t * p.tile_stride + 2 * pair)));
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        if constexpr (kHasDots) {
          DotAccumulate(x, weights[v], sums[t][v]);
        } else {
          WideAccumulate(x, weights[v], sums[t][v]);
        }
      }
    }
  }
  ONNXD_UNROLLED for (int t = 0; t < kTiles; ++t) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v)
        hn::Store(sums[t][v], kInts, p.out + t * kStrip + v * kLanes);
  }
  product.ahead = ahead;
}

// Multiplies each point of `tiles` tiles by that point's weights, in `count` columns of a strip.
void MultiplyPoints(const PackedInt8& b, int64_t tiles, int64_t column, int64_t count,
                    const Scratch& scratch) {
  auto multiply_4 = MultiplyTiles<false, 4>;
  auto multiply_5 = MultiplyTiles<false, 5>;
  if constexpr (kMayHaveDots && !HWY_TARGET_IS_NEON) {
    if (b.method == Int8Method::kDots) {
      multiply_4 = MultiplyTiles<true, 4>;
      multiply_5 = MultiplyTiles<true, 5>;
    }
  }
  const RowTiles parts(tiles, 5);
  const int64_t pairs = CeilDiv(b.k / 9, 2);
  const int64_t point_values = 2 * pairs * kStrip;
  const int16_t* weights =
      b.winograd.data<int16_t>() + column / kStrip * kWinogradPoints * point_values;
  PointProduct product = {
      .tile_stride = scratch.tile_stride,
      .pairs = pairs,
      .ahead_step = CeilDiv(2 * kStrip, parts.count * CeilDiv(count, kVectors * kLanes))};
  for (int64_t point = 0; point < kWinogradPoints; ++point, weights += point_values) {
    product.ahead = weights + point_values;
    for (int64_t n = 0; n < count; n += kVectors * kLanes) {
      product.weights = weights + 2 * pairs * n;
      product.inputs = scratch.inputs + point * scratch.point_stride;
      product.out = scratch.products + point * Scratch::kProductStride + n;
      for (int64_t part = 0; part < parts.count; ++part) {
        const int64_t rows = parts.Rows(part);
        (rows == 5 ? multiply_5 : multiply_4)(product);
        product.inputs += rows * scratch.tile_stride;
        product.out += rows * kStrip;
      }
    }
  }
}

constexpr int64_t kLineSums = 4 * kRunTiles * kStrip;

void TransformOutputTile(const int32_t* products, int64_t count, int32_t* sums) {
  const Ints inverse_of_9 = hn::Set(kInts, 0x38e38e39);
  for (int64_t n = 0; n < count; n += kLanes) {
    Ints down[6][4];
    ONNXD_UNROLLED for (int j = 0; j < 6; ++j) {
      Ints m[6];
      ONNXD_UNROLLED for (int i = 0; i < 6; ++i) {
        m[i] = hn::Load(kInts, products + (6 * i + j) * Scratch::kProductStride + n);
      }
      TransformProducts(m, down[j]);
    }
    ONNXD_UNROLLED for (int i = 0; i < 4; ++i) {
      Ints line[4];
      TransformProducts({down[0][i], down[1][i], down[2][i], down[3][i], down[4][i], down[5][i]},
                        line);
      ONNXD_UNROLLED for (int j = 0; j < 4; ++j) {
        hn::Store(hn::ShiftRight<6>(hn::Mul(line[j], inverse_of_9)), kInts,
                  sums + i * kLineSums + j * kStrip + n);
      }
    }
  }
}

void StoreTiles(const Int8GemmArgs& args, const ColumnTerms& terms, const GemmBlockRange& range,
                int64_t column, int64_t count, const Scratch& scratch) {
  const int64_t height = args.axes[0].output;
  const int64_t width = args.axes[1].output;
  for (int64_t done = 0, run = 0; done < range.rows; done += run) {
    const Tile tile(args, range.first_row + done);
    run = std::min({kRunTiles, range.rows - done, CeilDiv(width - tile.pixel, 4)});
    for (int64_t t = 0; t < run; ++t) {
      TransformOutputTile(scratch.products + (done + t) * kStrip, count,
                          scratch.sums + 4 * t * kStrip);
    }
    for (int64_t i = 0; i < std::min<int64_t>(4, height - tile.line); ++i) {
      const Int8Block line = {
          .args = args,
          .terms = terms,
          .first_row = (tile.image * height + tile.line + i) * width + tile.pixel,
          .rows = std::min(4 * run, width - tile.pixel)};
      StoreStrip(line, column, count, scratch.sums + i * kLineSums);
    }
  }
}

void ConvolveBlock(const Int8GemmArgs& args, const ColumnTerms& terms, const GemmBlockRange& range,
                   std::byte* memory, const Parallel& parallel) {
  const int64_t channels = args.b->k / 9;
  const Scratch scratch(channels, memory);
  std::memset(scratch.padding, args.a_quantization.zero_point, channels);
  for (int64_t t = 0; t < range.rows; ++t) {
    TransformInputTile(args, Tile(args, range.first_row + t), scratch,
                       scratch.inputs + t * scratch.tile_stride);
  }
  WorkMeter meter(parallel);
  for (int64_t n = 0; n < range.columns && !meter.ShouldStop(range.rows * args.b->k); n += kStrip) {
    const int64_t count = std::min(kStrip, range.columns - n);
    MultiplyPoints(*args.b, range.rows, range.first_column + n, count, scratch);
    StoreTiles(args, terms, range, range.first_column + n, count, scratch);
  }
}

}  // namespace onnxd::simd::HWY_NAMESPACE::winograd_in_int8
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT_T(kConvolveInt8WinogradBlock, winograd_in_int8::ConvolveBlock);

int64_t Int8WinogradScratchBytes(const Int8GemmShape& shape, int workers) {
  if (shape.winograd_tiles == 0) return 0;
  return PartsScratchBytes(workers, int8_winograd::Partition(shape, workers).tasks(), true,
                           int8_winograd::Scratch(shape.k / 9, nullptr).layout.bytes());
}

bool PaysToRunWinograd(const Int8GemmArgs& args, const ColumnTerms& terms, int workers) {
  if (args.b->winograd.data() == nullptr || args.axes.size() != 2 || terms.b_zeros != nullptr)
    return false;
  const Int8GemmShape shape = int8_winograd::ShapeWithTiles(args);
  return CostOfInt8Winograd(shape, args.b->method).saved > 0 &&
         4 * int8_winograd::Partition(shape, workers).tasks() >= 3 * int64_t{workers};
}

void RunInt8Winograd(const Int8GemmArgs& args, const ColumnTerms& terms, std::byte* scratch,
                     Parallel& parallel) {
  const int8_winograd::Partition partition(int8_winograd::ShapeWithTiles(args), parallel.workers());
  RunParts(parallel, partition.tasks(), true, scratch,
           int8_winograd::Scratch(args.b->k / 9, nullptr).layout.bytes(),
           [&](int64_t task, std::byte* memory, Parallel& /*within*/) {
             HWY_DYNAMIC_DISPATCH_T(kConvolveInt8WinogradBlock)(args, terms, partition.Block(task),
                                                                memory, parallel);
           });
}

}  // namespace onnxd::simd
#endif
