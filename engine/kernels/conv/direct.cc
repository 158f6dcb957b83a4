// A convolution as one implicit GEMM for each group. A row of the left matrix is a window of the
// image, read in place, so the only copy is the one that adds the padding.
#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/band.h"
#include "engine/kernels/conv/filter.h"
#include "engine/kernels/conv/filter_panels.h"
#include "engine/kernels/gemm/bf16.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/gemm/packing.h"
#include "engine/weights/packing_scope.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {
namespace {

// The length that the windows cover along an axis, counted from the start of the padding.
int64_t Extent(const WindowAxis& axis) { return (axis.output - 1) * axis.stride + axis.span(); }

bool ReadsPadding(const WindowAxis& axis) {
  return axis.pad_begin > 0 || Extent(axis) > axis.input;
}

// Copies the image into a padded one, whose size along each axis is Extent(axis).
void Pad(const ConvShape& shape, int64_t channels, const float* in, float* padded,
         Parallel& parallel) {
  const WindowAxis& last = shape.axes.back();
  const int64_t width = Extent(last);
  const int64_t before = std::min(last.pad_begin, width);
  const int64_t kept = std::min(last.input, width - before);
  int64_t lines = shape.batch;
  for (size_t i = 0; i + 1 < shape.axes.size(); ++i) lines *= Extent(shape.axes[i]);
  ForShares(parallel, lines, (1 << 14) / (width * channels + 1),
            [&](int64_t begin, int64_t end, int) {
              for (int64_t line = begin; line < end; ++line) {
                int64_t rest = line;
                int64_t source = 0;
                int64_t pitch = last.input;
                bool inside = kept > 0;
                for (size_t i = shape.axes.size() - 1; i-- > 0;) {
                  const WindowAxis& axis = shape.axes[i];
                  const int64_t at = rest % Extent(axis) - axis.pad_begin;
                  inside = inside && at >= 0 && at < axis.input;
                  source += at * pitch;
                  pitch *= axis.input;
                  rest /= Extent(axis);
                }
                float* to = padded + line * width * channels;
                float* const line_end = to + width * channels;
                if (inside) {
                  to = std::fill_n(to, before * channels, 0.0f);
                  to = std::copy_n(in + (source + rest * pitch) * channels, kept * channels, to);
                }
                std::fill(to, line_end, 0.0f);
              }
            });
}

// Appends `repeats - 1` copies of the `count` offsets, each `step` further on. Returns the new
// count.
int64_t Repeat(int64_t* offsets, int64_t count, int64_t repeats, int64_t step) {
  for (int64_t repeat = 1; repeat < repeats; ++repeat) {
    for (int64_t i = 0; i < count; ++i) offsets[repeat * count + i] = offsets[i] + repeat * step;
  }
  return count * repeats;
}

class DirectFilter final : public Filter {
 public:
  DirectFilter(const ConvWeights& weights, WeightFormat format, SharedWeights packed)
      : weights_(weights), format_(format), packed_(std::move(packed)) {}

  int64_t ScratchBytes(const ConvShape& shape, int workers) const override {
    const int64_t lines = BandLines(shape, workers);
    if (lines == 0) return Scratch(*this, shape, nullptr).layout.bytes();
    return PartsScratchBytes(workers, shape.batch * CeilDiv(shape.axes[0].output, lines), true,
                             BandBytes(shape, lines));
  }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const int64_t lines = BandLines(shape, parallel.workers());
    if (lines == 0) return RunWhole(shape, operands, parallel);
    const WindowAxis& cut = shape.axes[0];
    const int64_t bands = CeilDiv(cut.output, lines);
    const int64_t in_line = shape.in_pixels() / shape.batch / cut.input * weights_.in_channels();
    const int64_t out_line =
        shape.out_pixels() / shape.batch / cut.output * weights_.out_channels();
    RunParts(parallel, shape.batch * bands, true, operands.scratch, BandBytes(shape, lines),
             [&](int64_t task, std::byte* memory, Parallel& within) {
               const int64_t image = task / bands;
               const int64_t first = task % bands * lines;
               const Band band(cut, first, std::min(lines, cut.output - first));
               ConvShape part = {1, shape.axes};
               part.axes[0] = band.axis;
               const int64_t at = (image * cut.output + first) * out_line;
               RunWhole(part,
                        {operands.in + (image * cut.input + band.top) * in_line, operands.out + at,
                         operands.bias, operands.residual ? operands.residual + at : nullptr,
                         operands.activation, memory},
                        within);
             });
  }

  bool AddsInPlace() const override { return true; }

 private:
  // A large image is padded a band at a time, so that the copy stays in cache. Returns the number
  // of outputs per band along the first axis, or 0 to process the image whole.
  int64_t BandLines(const ConvShape& shape, int workers) const {
    if (std::ranges::none_of(shape.axes, ReadsPadding) || shape.in_pixels() == 0) return 0;
    const WindowAxis& cut = shape.axes[0];
    auto line_floats = static_cast<double>(weights_.in_channels() + 1);
    for (size_t i = 1; i < shape.axes.size(); ++i) line_floats *= Extent(shape.axes[i]);
    const auto cached = static_cast<int64_t>(CacheFloats() / (3 * line_floats * cut.stride));
    const int64_t line_pixels = shape.out_pixels() / shape.batch / cut.output;
    // Each band reads all the weights, and copies again the lines that it shares with the next.
    const int64_t lines =
        std::max({cached, CeilDiv(17 * TileRows(), line_pixels), 2 * cut.span() / cut.stride});
    const int64_t bands = cut.output / lines;
    if (shape.batch * bands < 2 * workers) return 0;
    return CeilDiv(cut.output, shape.batch == 1 ? RoundUp(bands, workers) : bands);
  }

  int64_t BandBytes(ConvShape shape, int64_t lines) const {
    shape.batch = 1;
    shape.axes[0].output = lines;
    shape.axes[0].pad_begin = 1;  // A padded band needs the most memory.
    return Scratch(*this, shape, nullptr).layout.bytes();
  }

  void RunWhole(const ConvShape& shape, const ConvOperands& operands, Parallel& parallel) const {
    const int64_t depth = weights_.taps * weights_.inputs;
    GemmArgs args = {
        .rows = shape.out_pixels(),
        .a = operands.in,
        .a_stride = weights_.in_channels(),
        .b = {packed_.data<float>(), depth, weights_.outputs, depth * format_.RowFloats(), format_},
        .c = operands.out,
        .c_stride = weights_.out_channels(),
        .epilogue = {1, operands.bias, operands.residual, weights_.out_channels(),
                     operands.activation},
    };
    const Scratch scratch(*this, shape, operands.scratch);
    if (scratch.padded != nullptr) {
      Pad(shape, weights_.in_channels(), operands.in, scratch.padded, parallel);
      args.a = scratch.padded;
    }
    if (scratch.row_offsets != nullptr) LocateWindows(shape, scratch, args);
    if (weights_.groups == 1) return Gemm(args, parallel);
    RunGroups(args, parallel);
  }

  struct Scratch {
    Scratch(const DirectFilter& filter, const ConvShape& shape, std::byte* memory)
        : layout(memory) {
      if (shape.is_pointwise()) return;
      row_offsets = layout.Take<int64_t>(shape.out_pixels());
      segments = layout.Take<int64_t>(filter.weights_.taps);
      if (std::ranges::none_of(shape.axes, ReadsPadding)) return;
      int64_t size = shape.batch * filter.weights_.in_channels();
      for (const WindowAxis& axis : shape.axes) size = MultiplySizes(size, Extent(axis));
      padded = layout.Take<float>(size);
    }

    ScratchLayout layout;
    int64_t* row_offsets = nullptr;
    int64_t* segments = nullptr;
    float* padded = nullptr;
  };

  void LocateWindows(const ConvShape& shape, const Scratch& scratch, GemmArgs& args) const {
    scratch.row_offsets[0] = 0;
    scratch.segments[0] = 0;
    int64_t rows = 1;
    int64_t segments = 1;
    int64_t pitch = weights_.in_channels();
    for (size_t i = shape.axes.size(); i-- > 0;) {
      const WindowAxis& axis = shape.axes[i];
      rows = Repeat(scratch.row_offsets, rows, axis.output, axis.stride * pitch);
      // Neighbouring pixels are contiguous in memory, so one segment covers them, which is
      // efficient even with few channels.
      const bool one_run = i + 1 == shape.axes.size() && axis.dilation == 1 && weights_.groups == 1;
      if (!one_run) {
        segments = Repeat(scratch.segments, segments, axis.kernel, axis.dilation * pitch);
      }
      pitch *= scratch.padded != nullptr ? Extent(axis) : axis.input;
    }
    Repeat(scratch.row_offsets, rows, shape.batch, pitch);
    args.row_offsets = scratch.row_offsets;
    args.segments = {scratch.segments, static_cast<size_t>(segments)};
  }

  // Runs every group on one small block of rows before moving on, so that those pixels stay in
  // cache.
  void RunGroups(const GemmArgs& args, Parallel& parallel) const {
    const int64_t block = 16 * TileRows();
    const int64_t group_floats = PackedSize(args.b.k, args.b.columns, format_);
    const int64_t work = std::min(block, args.rows) * group_floats + 1;
    const int64_t tasks = CeilDiv(args.rows, block) * weights_.groups;
    ForShares(parallel, tasks, (1 << 17) / work, [&](int64_t begin, int64_t end, int) {
      WorkMeter meter(parallel);
      for (int64_t task = begin; task < end; ++task) {
        if (meter.ShouldStop(work)) return;
        const int64_t row = task / weights_.groups * block;
        const int64_t group = task % weights_.groups;
        const int64_t channel = group * weights_.outputs;
        GemmArgs part = args.Rows(row, std::min(block, args.rows - row));
        part.a += group * weights_.inputs;
        part.b.data += group * group_floats;
        part.c += channel;
        if (part.epilogue.bias != nullptr) part.epilogue.bias += channel;
        if (part.epilogue.residual != nullptr) part.epilogue.residual += channel;
        Gemm(part);
      }
    });
  }

  // Only the dimensions are used, not the data.
  ConvWeights weights_;
  WeightFormat format_;
  SharedWeights packed_;
};

}  // namespace

FilterOr PackDirect(const ConvWeights& weights) {
  const int64_t width = PanelWidth();
  const int64_t depth = weights.inputs * weights.taps;
  WeightFormat format =
      ChooseFormat({weights.data, static_cast<size_t>(weights.out_channels() * depth)},
                   weights.outputs * depth, PackingScope::Threads());
  if (PacksRoundedPairs(depth, weights.outputs)) format.type = WeightType::kRoundedPairs;
  const int64_t tap_floats = weights.inputs * format.RowFloats();
  const int64_t group_floats = PackedSize(depth, weights.outputs, format);
  ASSIGN_OR_RETURN(const Buffer packed,
                   Buffer::Allocate(weights.groups * group_floats * sizeof(float)));
  const auto reorder = [&](int64_t group, int64_t first, const float* panel) {
    float* const group_start = packed.data<float>() + group * group_floats;
    if (first == 0) ZeroPackedTail(depth, weights.outputs, group_start, format);
    // In the weights K runs over channels and then taps; in a window, over taps and then channels.
    float* to = group_start + first / width * weights.taps * tap_floats;
    if (format.type == WeightType::kRoundedPairs) {
      // A pair may span two taps.
      const auto row = [&](int64_t k) {
        return panel + (k % weights.inputs * weights.taps + k / weights.inputs) * width;
      };
      return StoreRoundedPairs(row, depth, to);
    }
    for (int64_t tap = 0; tap < weights.taps; ++tap, to += tap_floats) {
      StorePanelRows(panel + tap * width, weights.taps * width, weights.inputs, format.type, to);
    }
  };
  RETURN_IF_ERROR(ForEachFilterPanel(weights, reorder));
  return std::make_shared<DirectFilter>(weights, format, ShareWeights(packed));
}

}  // namespace onnxd::simd
