// A transposed convolution as GEMM and col2im. The GEMM gives the "parts": the contribution of each
// input pixel through each tap. Each output pixel then sums the parts that land on it. No
// multiplication is spent on the zeros between strides, and the weights are read once.
#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/numeric/int128.h"
#include "engine/base/status.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/filter.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/image/pool_resize.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {
namespace {

// The x in [0, modulus) for which value * x is 1, modulo `modulus`. The two are coprime.
int64_t InverseModulo(int64_t value, int64_t modulus) {
  int64_t inverse = 0;
  for (int64_t rest = modulus, next = 1; value != 0;) {
    inverse = std::exchange(next, inverse - rest / value * next);
    rest = std::exchange(value, rest % value);
  }
  return (inverse + modulus) % modulus;
}

// Fills in the parts that land on outputs [first, first + count), given that the buffer of parts
// starts at input `origin`.
PoolResizeAxis Overlaps(const WindowAxis& axis, int64_t first, int64_t count, int64_t origin,
                        int64_t input_pitch, int64_t tap_pitch, PixelWindow* windows) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  const int64_t tap_step = axis.stride / common;
  const int64_t input_step = axis.dilation / common;
  // Parts land only on multiples of `common`. The taps that reach one are those that leave `phase`
  // when divided by `tap_step`, and from one multiple to the next the phase grows by `turn`.
  const int64_t turn = InverseModulo(input_step, tap_step);
  const int64_t start = first + axis.pad_begin;
  const int64_t multiple = CeilDiv(start, common);
  auto phase = static_cast<int64_t>(absl::int128(multiple) * turn % tap_step);
  std::fill_n(windows, count, PixelWindow());
  for (int64_t at = multiple * common; at < start + count;
       at += common, phase = (phase + turn) % tap_step) {
    const int64_t beyond = std::max<int64_t>(at - (axis.input - 1) * axis.stride, 0);
    const int64_t end = std::min(axis.kernel, at / axis.dilation + 1);
    int64_t tap = CeilDiv(beyond, axis.dilation);
    tap += (phase - tap % tap_step + tap_step) % tap_step;
    if (tap >= end) continue;
    const int64_t input = (at - tap * axis.dilation) / axis.stride;
    windows[at - start] = {(input - origin) * input_pitch + tap * tap_pitch,
                           CeilDiv(end - tap, tap_step)};
  }
  const bool overlaps = tap_step < axis.kernel && input_step < axis.input;
  return {{windows, static_cast<size_t>(count)},
          overlaps ? tap_step * tap_pitch - input_step * input_pitch : 0};
}

class TransposedFilter final : public Filter {
 public:
  TransposedFilter(const ConvWeights& weights, SharedWeights packed)
      : weights_(weights), packed_(std::move(packed)) {}

  int64_t ScratchBytes(const ConvShape& shape, int workers) const override {
    const Bands bands = BandsOf(shape, workers);
    return PartsScratchBytes(workers, bands.count, bands.one_per_worker,
                             Scratch(*this, shape, bands, nullptr).layout.bytes());
  }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const Bands bands = BandsOf(shape, parallel.workers());
    RunParts(parallel, bands.count, bands.one_per_worker, operands.scratch,
             Scratch(*this, shape, bands, nullptr).layout.bytes(),
             [&](int64_t band, std::byte* memory, Parallel& within) {
               RunBand(shape, operands, bands, band, memory, within);
             });
  }

 private:
  // To keep the parts in cache, a large image is split into bands along its first axis. Small
  // images are processed several at a time.
  struct Bands {
    int64_t images;
    int64_t outputs;
    // The maximum number of inputs that a band reads along the first axis.
    int64_t inputs;
    int64_t per_image;
    int64_t count;
    bool one_per_worker;
  };

  int64_t part_floats() const { return weights_.taps * weights_.out_channels(); }

  static int64_t LinePixels(const ConvShape& shape) {
    int64_t pixels = 1;
    for (size_t i = 1; i < shape.axes.size(); ++i) pixels *= shape.axes[i].input;
    return pixels;
  }

  Bands BandsOf(const ConvShape& shape, int workers) const {
    const WindowAxis& axis = shape.axes[0];
    const int64_t pixels = std::max(CacheFloats() / 2 / part_floats(), 16 * TileRows());
    // Inputs on the border of two bands are multiplied for both.
    const int64_t shared = (axis.span() - 1) / axis.stride;
    const int64_t lines = std::max(CeilDiv(pixels, std::max<int64_t>(LinePixels(shape), 1)),
                                   std::min(shared, axis.input) * 16);
    Bands bands = {1, axis.output, axis.input, 1};
    if (lines * 2 <= axis.input) {
      bands.outputs = std::min(lines * axis.stride, axis.output);
      bands.inputs = lines + shared + 1;
      bands.per_image = CeilDiv(axis.output, bands.outputs);
    } else {
      bands.images = std::clamp<int64_t>(lines / std::max<int64_t>(axis.input, 1), 1, shape.batch);
    }
    bands.count = CeilDiv(shape.batch, bands.images) * bands.per_image;
    bands.one_per_worker = bands.count >= 4 * workers;
    return bands;
  }

  struct Scratch {
    Scratch(const TransposedFilter& filter, const ConvShape& shape, const Bands& bands,
            std::byte* memory)
        : layout(memory) {
      const int64_t pixels = bands.images * bands.inputs * LinePixels(shape);
      parts = layout.Take<float>(MultiplySizes(pixels, filter.part_floats()));
      int64_t outputs = bands.outputs;
      for (size_t i = 1; i < shape.axes.size(); ++i) outputs += shape.axes[i].output;
      windows = layout.Take<PixelWindow>(outputs + filter.weights_.groups);
    }

    ScratchLayout layout;
    // [pixels, groups, taps, outputs]
    float* parts;
    PixelWindow* windows;
  };

  void RunBand(const ConvShape& shape, const ConvOperands& operands, const Bands& bands,
               int64_t band, std::byte* memory, Parallel& parallel) const {
    const WindowAxis& cut = shape.axes[0];
    const int64_t image = band / bands.per_image * bands.images;
    const int64_t images = std::min(bands.images, shape.batch - image);
    const int64_t first = band % bands.per_image * bands.outputs;
    const int64_t count = std::min(bands.outputs, cut.output - first);
    const bool reads_all = bands.inputs >= cut.input;
    const int64_t before = std::max<int64_t>(first + cut.pad_begin - cut.span() + 1, 0);
    const int64_t origin = reads_all ? 0 : std::min(CeilDiv(before, cut.stride), cut.input);
    const int64_t needed = (first + count - 1 + cut.pad_begin) / cut.stride + 1 - origin;
    const int64_t inputs = reads_all ? cut.input : std::min(needed, cut.input - origin);

    const Scratch scratch(*this, shape, bands, memory);
    const int64_t line = LinePixels(shape);
    const float* in = operands.in + (image * cut.input + origin) * line * weights_.in_channels();
    const int64_t columns = weights_.taps * weights_.outputs;
    const int64_t rows = images * inputs * line;
    const int64_t work = std::min(MultiplySizes(rows, weights_.inputs * columns), kMaxElements);
    WorkMeter meter(parallel);
    for (int64_t group = 0; group < weights_.groups; ++group) {
      if (meter.ShouldStop(work)) return;
      const float* b = packed_.data<float>() + group * PackedSize(weights_.inputs, columns);
      Gemm({rows,
            in + group * weights_.inputs,
            weights_.in_channels(),
            {b, weights_.inputs, columns, weights_.inputs * PanelWidth()},
            scratch.parts + group * columns,
            part_floats()},
           parallel);
    }

    absl::InlinedVector<PoolResizeAxis, 4> axes(shape.axes.size());
    PixelWindow* windows = scratch.windows;
    int64_t input_pitch = part_floats();
    int64_t tap_pitch = weights_.outputs;
    int64_t out_line = weights_.out_channels();
    for (size_t i = axes.size(); i-- > 1;) {
      const WindowAxis& axis = shape.axes[i];
      axes[i] = Overlaps(axis, 0, axis.output, 0, input_pitch, tap_pitch, windows);
      windows += axis.output;
      input_pitch *= axis.input;
      tap_pitch *= axis.kernel;
      out_line *= axis.output;
    }
    axes[0] = Overlaps(cut, first, count, origin, input_pitch, tap_pitch, windows);
    PoolResize sum = {.images = images,
                      .image_stride = inputs * input_pitch,
                      .axes = axes,
                      .channels = weights_.outputs,
                      .bias = operands.bias,
                      .activation = operands.activation};
    float* out = operands.out + (image * cut.output + first) * out_line;
    if (weights_.groups == 1) return PoolResizePixels(sum, scratch.parts, out, parallel);
    SumGroups(sum, scratch.parts, windows + count, out, images * count * out_line, parallel);
  }

  // The groups become one more axis. The bias varies along it, and so is added afterwards.
  void SumGroups(PoolResize sum, const float* parts, PixelWindow* windows, float* out, int64_t size,
                 Parallel& parallel) const {
    for (int64_t group = 0; group < weights_.groups; ++group) {
      windows[group] = {group * weights_.taps * weights_.outputs, 1};
    }
    absl::InlinedVector<PoolResizeAxis, 4> axes(sum.axes.begin(), sum.axes.end());
    axes.push_back({{windows, static_cast<size_t>(weights_.groups)}});
    sum.axes = axes;
    const float* bias = std::exchange(sum.bias, nullptr);
    const Activation activation = std::exchange(sum.activation, {});
    PoolResizePixels(sum, parts, out, parallel);
    for (int64_t i = 0; bias != nullptr && i < size; i += weights_.out_channels()) {
      for (int64_t c = 0; c < weights_.out_channels(); ++c) out[i + c] += bias[c];
    }
    Activate(activation, out, size, out);
  }

  // Only the dimensions are used, not the data.
  ConvWeights weights_;
  SharedWeights packed_;
};

}  // namespace

FilterOr PackTransposed(const ConvWeights& weights) {
  const int64_t columns = weights.taps * weights.outputs;
  const int64_t group_floats = PackedSize(weights.inputs, columns);
  ASSIGN_OR_RETURN(const Buffer packed,
                   Buffer::Allocate(weights.groups * group_floats * sizeof(float)));
  ASSIGN_OR_RETURN(const Buffer by_tap, Buffer::Allocate(weights.inputs * columns * sizeof(float)));
  Serial serial;
  for (int64_t group = 0; group < weights.groups && group_floats > 0; ++group) {
    Transpose(DType::kFloat32, weights.data + group * weights.inputs * columns,
              Shape{weights.inputs, weights.outputs, weights.taps}, Shape{0, 2, 1}, by_tap.data(),
              serial);
    PackB({by_tap.data<float>(), weights.inputs, columns, columns, 1},
          packed.data<float>() + group * group_floats);
    ZeroPackedTail(weights.inputs, columns, packed.data<float>() + group * group_floats);
  }
  return std::make_shared<TransposedFilter>(weights, ShareWeights(packed));
}

}  // namespace onnxd::simd
