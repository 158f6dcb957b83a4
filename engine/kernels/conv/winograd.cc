#include "engine/kernels/conv/winograd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "engine/base/status.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/filter_panels.h"
#include "engine/kernels/conv/non_finite.h"
#include "engine/kernels/conv/vertical_winograd.h"
#include "engine/kernels/conv/winograd_partition.h"
#include "engine/kernels/conv/winograd_transforms.h"
#include "engine/kernels/gemm/bf16.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/gemm/packing.h"
#include "engine/kernels/gemm/paired.h"
#include "engine/kernels/gemm/skip_zeros.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {
namespace {

constexpr int SizeOf(int tile, int64_t stride) { return (tile - 1) * static_cast<int>(stride) + 3; }
constexpr int64_t Positions(int64_t size) { return size * size; }

// The sizes after narrow groups are merged until they fill a panel. The merged weights are block
// diagonal, which keeps the groups apart.
ConvWeights WithWideGroups(ConvWeights weights) {
  while (weights.groups % 2 == 0 && 2 * weights.outputs <= PanelWidth()) {
    weights.groups /= 2;
    weights.inputs *= 2;
    weights.outputs *= 2;
  }
  return weights;
}

// An odd number of cache lines, so that the positions of a tile fall in different cache sets.
int64_t SpreadStride(int64_t floats) {
  return (CeilDiv(floats, kWinogradChannels) | 1) * kWinogradChannels;
}

int64_t PositionFloats(const ConvWeights& weights, WeightFormat format) {
  return SpreadStride(weights.groups * PackedSize(weights.inputs, weights.outputs, format));
}

// With `tile` 0, that of the direct algorithm. The 4x4 tile's transforms would magnify the rounding
// of bfloat16 too much, so it stays in float32.
WeightFormat FormatOf(const ConvWeights& weights, int tile) {
  const int64_t k = weights.inputs * (tile == 0 ? weights.taps : 1);
  const bool rounds = tile < 4 && PacksRoundedPairs(k, weights.outputs);
  return {rounds ? WeightType::kRoundedPairs : WeightType::kFloat32, !rounds};
}

// Like TransformWeights, for panels of any format.
void TransformPanel(int size, const float* panel, int64_t inputs, WeightFormat format, float* to,
                    int64_t position_stride) {
  if (format.type == WeightType::kFloat32) {
    return TransformWeights(size, panel, inputs, to, position_stride);
  }
  constexpr int64_t kPieceFloats = 512;
  std::array<float, Positions(6) * kPieceFloats> pieces;
  const int64_t width = PanelWidth();
  for (int64_t first = 0; first < inputs; first += kPieceFloats / width) {
    const int64_t count = std::min(kPieceFloats / width, inputs - first);
    TransformWeights(size, panel + first * 9 * width, count, pieces.data(), kPieceFloats);
    for (int64_t position = 0; position < Positions(size); ++position) {
      StorePanelRows(pieces.data() + position * kPieceFloats, width, count, format.type,
                     to + position * position_stride + first * format.RowFloats());
    }
  }
}

class WinogradFilter final : public Filter {
 public:
  WinogradFilter(const ConvWeights& weights, int tile, int size, SharedWeights packed,
                 NonFiniteFallback fallback)
      : weights_(weights),
        tile_(tile),
        size_(size),
        format_(FormatOf(weights, tile)),
        packed_(std::move(packed)),
        fallback_(std::move(fallback)) {}

  absl::Status RunNonFinite(const ConvShape& shape, const ConvOperands& operands,
                            Parallel& parallel) const override {
    return fallback_.Run(*this, shape, operands, parallel);
  }

  int64_t ScratchBytes(const ConvShape& shape, int workers) const override {
    const Blocks blocks = BlocksOf(shape, workers);
    return PartsScratchBytes(workers, blocks.parts(), blocks.one_per_worker,
                             Scratch(*this, blocks, nullptr).layout.bytes());
  }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const Blocks blocks = BlocksOf(shape, parallel.workers());
    RunParts(parallel, blocks.parts(), blocks.one_per_worker, operands.scratch,
             Scratch(*this, blocks, nullptr).layout.bytes(),
             [&](int64_t part, std::byte* memory, Parallel& within) {
               const Slice slice = blocks.one_per_worker ? SliceOf(blocks, part / blocks.count)
                                                         : Slice{0, weights_.out_channels()};
               RunBlock(shape, operands, blocks, part % blocks.count, slice, memory, within);
             });
  }

 private:
  // The tiles of all the images, partitioned into blocks. Each block reads all the weights.
  struct Blocks {
    int64_t down;
    int64_t across;
    int64_t tiles;
    // See WinogradPartition.
    int64_t count;
    int64_t slices;
    bool one_per_worker;

    int64_t parts() const { return one_per_worker ? count * slices : count; }
  };

  Blocks BlocksOf(const ConvShape& shape, int workers) const {
    Blocks blocks = {CeilDiv(shape.axes[0].output, tile_), CeilDiv(shape.axes[1].output, tile_)};
    blocks.tiles = shape.batch * blocks.down * blocks.across;
    // Small blocks stay in cache, but large weights need many tiles per block to amortize loading
    // them.
    const int64_t tile_floats =
        Positions(size_) * std::max(weights_.in_channels(), weights_.out_channels());
    const int64_t weight_floats = packed_.size() / static_cast<int64_t>(sizeof(float));
    const int64_t least = std::clamp<int64_t>(weight_floats / tile_floats / 4, 18, 72);
    int64_t most = std::max(least, CacheFloats() / 2 / tile_floats);
    // Pairing scales the weights again for each block. A block with enough channels for it to pay
    // is beyond the L2 cache anyway.
    constexpr int64_t kPairedTiles = 128;
    const PackedB sizes = {.k = weights_.inputs, .columns = weights_.outputs};
    if (format_.finite && PairedCost({.rows = kPairedTiles, .b = sizes}) < 0.9) {
      most = std::max(most, kPairedTiles);
    }
    const int64_t most_slices =
        weights_.groups == 1 ? std::max<int64_t>(weights_.outputs / SliceUnit(), 1) : 1;
    const WinogradPartition partition =
        PartitionWinograd({blocks.tiles, least, most, Positions(size_), most_slices}, workers);
    blocks.count = partition.blocks;
    blocks.slices = partition.slices;
    blocks.one_per_worker = partition.one_per_worker;
    return blocks;
  }

  // A contiguous range of output channels.
  struct Slice {
    int64_t first;
    int64_t count;
  };

  static int64_t SliceUnit() { return std::max(PanelWidth(), kWinogradChannels); }

  Slice SliceOf(const Blocks& blocks, int64_t slice) const {
    const int64_t units = weights_.out_channels() / SliceUnit();
    const auto start = [&](int64_t i) {
      return i == blocks.slices ? weights_.out_channels() : units * i / blocks.slices * SliceUnit();
    };
    return {start(slice), start(slice + 1) - start(slice)};
  }

  struct Scratch {
    Scratch(const WinogradFilter& filter, const Blocks& blocks, std::byte* memory)
        : layout(memory) {
      const int64_t tiles = CeilDiv(blocks.tiles, blocks.count);
      const ConvWeights& weights = filter.weights_;
      const int64_t positions = Positions(filter.size_);
      stride = SpreadStride(tiles * std::max(weights.in_channels(), weights.out_channels()));
      zeros = layout.Take<float>(weights.in_channels());
      // When one thread takes the positions in order, each GEMM may overwrite the inputs of the
      // previous one.
      const int64_t lead = blocks.one_per_worker ? 1 : positions;
      products = layout.Take<float>((lead + positions) * stride);
      inputs = products == nullptr ? nullptr : products + lead * stride;
    }

    ScratchLayout layout;
    int64_t stride;
    // A pixel of padding.
    float* zeros;
    // Both [positions, tiles, channels].
    float* inputs;
    float* products;
  };

  struct Place {
    int64_t image;
    int64_t y;
    int64_t x;
  };

  Place PlaceOf(const Blocks& blocks, int64_t tile) const {
    const int64_t line = tile / blocks.across;
    return {line / blocks.down, line % blocks.down * tile_, tile % blocks.across * tile_};
  }

  void RunBlock(const ConvShape& shape, const ConvOperands& operands, const Blocks& blocks,
                int64_t block, Slice slice, std::byte* memory, Parallel& parallel) const {
    const int64_t least = blocks.tiles / blocks.count;
    const int64_t longer = blocks.tiles % blocks.count;
    const int64_t first = block * least + std::min(block, longer);
    const int64_t tiles = least + (block < longer ? 1 : 0);
    const Scratch scratch(*this, blocks, memory);
    std::fill_n(scratch.zeros, weights_.in_channels(), 0.0f);
    ForShares(parallel, tiles, 2, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        ReadTile(shape, operands.in, PlaceOf(blocks, first + i), scratch, i);
      }
    });
    const int64_t positions = Positions(size_);
    const int64_t gemms = positions * (blocks.one_per_worker ? 1 : blocks.slices);
    ForShares(parallel, gemms, 1, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        Multiply(scratch, i % positions, tiles, slice,
                 blocks.one_per_worker ? slice : SliceOf(blocks, i / positions));
      }
    });
    ForShares(parallel, tiles, 2, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        WriteTile(shape, operands, PlaceOf(blocks, first + i), slice, scratch, i);
      }
    });
  }

  void ReadTile(const ConvShape& shape, const float* in, Place place, const Scratch& scratch,
                int64_t index) const {
    const WindowAxis& down = shape.axes[0];
    const WindowAxis& across = shape.axes[1];
    const int64_t channels = weights_.in_channels();
    const float* pixels[Positions(6)];
    const float** pixel = pixels;
    for (int64_t y = down.start(place.y), y_end = y + size_; y < y_end; ++y) {
      const int64_t line = (place.image * down.input + y) * across.input;
      for (int64_t x = across.start(place.x), x_end = x + size_; x < x_end; ++x) {
        const bool inside = y >= 0 && y < down.input && x >= 0 && x < across.input;
        *pixel++ = inside ? in + (line + x) * channels : scratch.zeros;
      }
    }
    TransformInput(size_, pixels, channels, scratch.inputs + index * channels, scratch.stride);
  }

  // Computes `slice`, which lies within the channels that the scratch holds.
  void Multiply(const Scratch& scratch, int64_t position, int64_t tiles, Slice held,
                Slice slice) const {
    const int64_t group_floats = PackedSize(weights_.inputs, weights_.outputs, format_);
    GemmArgs args = {
        tiles,
        scratch.inputs + position * scratch.stride,
        weights_.in_channels(),
        {packed_.data<float>() + position * PositionFloats(weights_, format_), weights_.inputs,
         weights_.outputs, weights_.inputs * format_.RowFloats(), format_},
        scratch.products + position * scratch.stride + slice.first - held.first,
        held.count};
    if (weights_.groups == 1) {
      args.b = args.b.Columns(slice.first, slice.count);
      args.next_b = args.b.data + PositionFloats(weights_, format_);
    }
    for (int64_t group = 0; group < weights_.groups; ++group) {
      Gemm(args);
      args.a += weights_.inputs;
      args.b.data += group_floats;
      args.c += weights_.outputs;
    }
  }

  // A NaN or infinity in a tile's input reaches every output channel of its group, at one position
  // or more. So it is enough to look at one channel of each group.
  bool ProductsAreFinite(const float* products, int64_t stride) const {
    bool finite = true;
    for (int64_t group = 0; group < weights_.groups; ++group, products += weights_.outputs) {
      for (int64_t position = 0; position < Positions(size_); ++position) {
        finite &= std::isfinite(products[position * stride]);
      }
    }
    return finite;
  }

  void WriteTile(const ConvShape& shape, const ConvOperands& operands, Place place, Slice slice,
                 const Scratch& scratch, int64_t index) const {
    const int64_t height = shape.axes[0].output;
    const int64_t width = shape.axes[1].output;
    const int64_t channels = weights_.out_channels();
    const int64_t at =
        ((place.image * height + place.y) * width + place.x) * channels + slice.first;
    TransformOutput(size_, scratch.products + index * slice.count, scratch.stride,
                    {.channels = slice.count,
                     .height = std::min<int64_t>(tile_, height - place.y),
                     .width = std::min<int64_t>(tile_, width - place.x),
                     .pixel_stride = channels,
                     .line_stride = width * channels,
                     .bias = operands.bias ? operands.bias + slice.first : nullptr,
                     .residual = operands.residual ? operands.residual + at : nullptr,
                     .activation = operands.activation,
                     .out = operands.out + at});
    if (operands.saw_non_finite != nullptr &&
        !ProductsAreFinite(scratch.products + index * slice.count, scratch.stride)) {
      operands.saw_non_finite->store(true, std::memory_order_relaxed);
    }
  }

  // Only the dimensions are used, not the data.
  ConvWeights weights_;
  int tile_;
  int size_;
  WeightFormat format_;
  // [positions, groups, panels, inputs, PanelWidth()]
  SharedWeights packed_;
  NonFiniteFallback fallback_;
};

}  // namespace

bool FitsWinograd(const ConvWeights& weights, int64_t stride) {
  if (FitsVerticalWinograd(weights)) return stride == 1;
  return weights.taps == 9 && weights.inputs > 1 && weights.in_channels() >= kWinogradChannels &&
         weights.out_channels() >= kWinogradChannels;
}

FilterOr PackWinograd(const ConvWeights& weights, int tile, int64_t stride) {
  if (FitsVerticalWinograd(weights)) return PackVerticalWinograd(weights);
  const int size = SizeOf(tile, stride);
  ConvWeights wide = WithWideGroups(weights);
  const int64_t depth = wide.inputs * 9;
  Buffer joined;
  if (wide.groups != weights.groups) {
    ASSIGN_OR_RETURN(joined, Buffer::Allocate(wide.out_channels() * depth * sizeof(float)));
    std::fill_n(joined.data<float>(), wide.out_channels() * depth, 0.0f);
    const int64_t own = weights.inputs * 9;
    for (int64_t out = 0; out < wide.out_channels(); ++out) {
      std::copy_n(weights.data + out * own, own,
                  joined.data<float>() + out * depth + out % wide.outputs / weights.outputs * own);
    }
    wide.data = joined.data<float>();
  }

  const WeightFormat format = FormatOf(wide, tile);
  const int64_t pitch = PositionFloats(wide, format);
  ASSIGN_OR_RETURN(const Buffer packed, Buffer::Allocate(Positions(size) * pitch * sizeof(float)));
  const int64_t group_floats = PackedSize(wide.inputs, wide.outputs, format);
  const auto transform = [&](int64_t group, int64_t first, const float* panel) {
    float* to = packed.data<float>() + group * group_floats +
                first / PanelWidth() * wide.inputs * format.RowFloats();
    TransformPanel(size, panel, wide.inputs, format, to, pitch);
  };
  RETURN_IF_ERROR(ForEachFilterPanel(wide, transform));
  // ShareWeights compares the padding too.
  for (int64_t position = 0; position < Positions(size); ++position) {
    float* const start = packed.data<float>() + position * pitch;
    for (int64_t group = 0; group < wide.groups; ++group) {
      ZeroPackedTail(wide.inputs, wide.outputs, start + group * group_floats, format);
    }
    std::fill(start + wide.groups * group_floats, start + pitch, 0.0f);
  }
  ASSIGN_OR_RETURN(NonFiniteFallback fallback, NonFiniteFallback::Make(weights));
  return std::make_shared<WinogradFilter>(wide, tile, size, ShareWeights(packed),
                                          std::move(fallback));
}

ConvCost CostOf3x3(const ConvWeights& weights, int64_t images, int64_t height, int64_t width,
                   int tile, int64_t stride, bool follows_relu) {
  if (tile != 0 && FitsVerticalWinograd(weights))
    return CostOfVerticalWinograd(weights, images, height, width);
  // A core does PanelWidth() multiplications per cycle, and loading a weight takes as long as using
  // it for up to 16 rows. A transform takes about three cycles for each vector that it stores. In
  // bfloat16, a float holds two weights, which are loaded and multiplied together.
  const ConvWeights used = tile == 0 ? weights : WithWideGroups(weights);
  const int64_t per_weight = tile == 0 ? 9 : Positions(SizeOf(tile, stride));
  const int64_t floats =
      per_weight * used.groups * PackedSize(used.inputs, used.outputs, FormatOf(used, tile));
  const int64_t step = std::max(tile, 1);
  const double rows = static_cast<double>(images) * CeilDiv(height, step) * CeilDiv(width, step);
  const auto panel = static_cast<double>(PanelWidth());
  double cycles = std::max(rows, std::min(panel, 16.0)) / panel * floats;
  if (tile == 0 && follows_relu && rows > TileRows() &&
      MaySkipZeros(used.inputs * 3, used.outputs, FormatOf(used, tile))) {
    // In trained networks, about 60% of the inputs of such a layer are zero.
    cycles *= 0.63;
  }
  if (tile != 0) {
    cycles += rows * per_weight * (used.in_channels() + used.out_channels()) * 6 / panel;
  }
  return {cycles, floats * static_cast<int64_t>(sizeof(float))};
}

}  // namespace onnxd::simd
