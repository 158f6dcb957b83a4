#include "engine/kernels/conv/vertical_winograd.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/non_finite.h"
#include "engine/kernels/gemm/gemm.h"

#ifndef ONNXD_KERNELS_VERTICAL_WINOGRAD_ONCE_
#define ONNXD_KERNELS_VERTICAL_WINOGRAD_ONCE_
namespace onnxd::simd {

// Four lines of one image's output, and up to kPixels of their pixels.
struct VerticalTile {
  static constexpr int64_t kPixels = 64;
  static constexpr int64_t kMaxInputs = 8;

  int64_t image;
  int64_t line;
  int64_t pixel;
};

}  // namespace onnxd::simd
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/conv/vertical_winograd.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/conv/winograd_lines-inl.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::vertical_winograd {

using namespace winograd_lines;

// The pixels whose six sums are in registers at once.
constexpr int kPixelsAtOnce = HWY_TARGET <= HWY_AVX3 || HWY_TARGET_IS_NEON ? 4 : 2;
constexpr int64_t kLineFloats = (VerticalTile::kPixels + 2) * VerticalTile::kMaxInputs;
static_assert(kLineFloats % kLanes == 0);

// Writes [outputs / kLanes, inputs, 6 positions, 3 columns of the window, kLanes].
void TransformFilter(const ConvWeights& weights, float* to) {
  const D d;
  for (int64_t first = 0; first < weights.outputs; first += kLanes) {
    for (int64_t input = 0; input < weights.inputs; ++input, to += 18 * kLanes) {
      HWY_ALIGN float taps[9][kLanes];
      for (int64_t i = 0; i < 9 * kLanes; ++i) {
        taps[i % 9][i / 9] = weights.data[((first + i / 9) * weights.inputs + input) * 9 + i % 9];
      }
      for (int x = 0; x < 3; ++x) {
        V column[6] = {hn::Load(d, taps[x]), hn::Load(d, taps[3 + x]), hn::Load(d, taps[6 + x])};
        WeightLine(column);
        for (int i = 0; i < 6; ++i) hn::Store(column[i], d, to + (3 * i + x) * kLanes);
      }
    }
  }
}

// Transforms the six input lines under `pixels` outputs, padding included.
void TransformLines(const ConvShape& shape, const float* in, int64_t channels,
                    const VerticalTile& tile, int64_t pixels, float (&lines)[6][kLineFloats]) {
  const WindowAxis& y = shape.axes[0];
  const WindowAxis& x = shape.axes[1];
  const int64_t left = x.start(tile.pixel);
  const int64_t begin = std::clamp<int64_t>(-left, 0, pixels + 2);
  const int64_t end = std::clamp(x.input - left, begin, pixels + 2);
  const int64_t floats = RoundUp((pixels + 2) * channels, kLanes);
  for (int i = 0; i < 6; ++i) {
    const int64_t row = y.start(tile.line) + i;
    std::fill_n(lines[i], floats, 0.0f);
    if (row < 0 || row >= y.input || begin == end) continue;
    std::copy_n(in + ((tile.image * y.input + row) * x.input + left + begin) * channels,
                (end - begin) * channels, lines[i] + begin * channels);
  }
  const D d;
  for (int64_t at = 0; at < floats; at += kLanes) {
    V column[6];
    ONNXD_UNROLLED for (int i = 0; i < 6; ++i) column[i] = hn::Load(d, lines[i] + at);
    InputLine(column);
    ONNXD_UNROLLED for (int i = 0; i < 6; ++i) hn::Store(column[i], d, lines[i] + at);
  }
}

// Where the results of four lines go, and what they are clamped to.
struct Destination {
  int64_t pixel_stride;
  int64_t line_stride;
  float low;
  float high;
};

// Computes one vector of outputs of kPixelsAtOnce pixels. Neighbouring windows share each
// broadcast. Returns zeros if every sum is finite.
HWY_NOINLINE V ConvolvePixels(const float* in, int64_t inputs, const float* weights,
                              const float* bias, const Destination& to, float* out) {
  const D d;
  V sums[kPixelsAtOnce][6];
  ONNXD_UNROLLED for (auto& of_pixel : sums) {
    ONNXD_UNROLLED for (V& sum : of_pixel) sum = hn::Zero(d);
  }
  const float* const end = in + inputs;
  do {
    ONNXD_UNROLLED for (int i = 0; i < 6; ++i, weights += 3 * kLanes) {
      const V taps[3] = {hn::Load(d, weights), hn::Load(d, weights + kLanes),
                         hn::Load(d, weights + 2 * kLanes)};
      ONNXD_UNROLLED for (int column = 0; column < kPixelsAtOnce + 2; ++column) {
        const V value = hn::Set(d, in[i * kLineFloats + column * inputs]);
        ONNXD_UNROLLED for (int x = 0; x < 3; ++x) {
          const int p = column - x;
          if (p >= 0 && p < kPixelsAtOnce) sums[p][i] = hn::MulAdd(value, taps[x], sums[p][i]);
        }
      }
    }
  } while (++in != end);

  const Destination place = to;  // A copy that no store can alias.
  const V biases = bias ? hn::LoadU(d, bias) : hn::Zero(d);
  V probe = hn::Zero(d);
  ONNXD_UNROLLED for (int p = 0; p < kPixelsAtOnce; ++p, out += place.pixel_stride) {
    OutputLine(sums[p]);
    // The first and the last output take in all six sums.
    probe = hn::MulAdd(hn::Add(sums[p][0], sums[p][3]), hn::Zero(d), probe);
    ONNXD_UNROLLED for (int y = 0; y < 4; ++y) {
      hn::StoreU(
          Between(hn::Add(sums[p][y], biases), hn::Set(d, place.low), hn::Set(d, place.high)), d,
          out + y * place.line_stride);
    }
  }
  return probe;
}

// Returns false if a sum was NaN or infinite.
bool ConvolveTile(const ConvWeights& packed, const ConvShape& shape, const ConvOperands& operands,
                  const VerticalTile& tile) {
  const D d;
  const int64_t inputs = packed.inputs;
  const int64_t outputs = packed.outputs;
  const int64_t width = shape.axes[1].output;
  const int64_t height = std::min<int64_t>(4, shape.axes[0].output - tile.line);
  const int64_t pixels = std::min(VerticalTile::kPixels, width - tile.pixel);
  HWY_ALIGN float lines[6][kLineFloats];
  TransformLines(shape, operands.in, inputs, tile, RoundUp(pixels, kPixelsAtOnce), lines);

  const int64_t first =
      ((tile.image * shape.axes[0].output + tile.line) * width + tile.pixel) * outputs;
  const int64_t line_stride = width * outputs;
  float* const out = operands.out + first;
  const float* const residual = operands.residual ? operands.residual + first : nullptr;
  const Destination direct = {outputs, line_stride, operands.activation.low(),
                              operands.activation.high()};
  const Destination staged = {kLanes, kPixelsAtOnce * kLanes, Activation().low(),
                              Activation().high()};
  V probe = hn::Zero(d);
  for (int64_t pixel = 0; pixel < pixels; pixel += kPixelsAtOnce) {
    const int64_t count = std::min<int64_t>(kPixelsAtOnce, pixels - pixel);
    const bool is_direct = height == 4 && count == kPixelsAtOnce && residual == nullptr;
    for (int64_t n = 0; n < outputs; n += kLanes) {
      HWY_ALIGN float results[4 * kPixelsAtOnce * kLanes];
      probe = hn::Add(
          probe,
          ConvolvePixels(lines[0] + pixel * inputs, inputs, packed.data + n * inputs * 18,
                         operands.bias ? operands.bias + n : nullptr, is_direct ? direct : staged,
                         is_direct ? out + pixel * outputs + n : results));
      for (int64_t y = 0; y < height && !is_direct; ++y) {
        ONNXD_ROLLED for (int64_t p = 0; p < count; ++p) {
          const int64_t at = y * line_stride + (pixel + p) * outputs + n;
          V value = hn::Load(d, results + y * staged.line_stride + p * kLanes);
          if (residual != nullptr) value = hn::Add(value, hn::LoadU(d, residual + at));
          hn::StoreU(Between(value, hn::Set(d, direct.low), hn::Set(d, direct.high)), d, out + at);
        }
      }
    }
  }
  if (operands.activation.needs_sweep()) {
    ActivateRows(operands.activation, out, height, pixels * outputs, line_stride);
  }
  return hn::AllTrue(d, hn::Eq(probe, hn::Zero(d)));
}

}  // namespace onnxd::simd::HWY_NAMESPACE::vertical_winograd
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {
namespace {

HWY_EXPORT_T(kTransformVerticalFilter, vertical_winograd::TransformFilter);
HWY_EXPORT_T(kConvolveVerticalTile, vertical_winograd::ConvolveTile);

int64_t VerticalWinogradBytes(const ConvWeights& weights) {
  return 18 * weights.inputs * weights.outputs * int64_t{sizeof(float)};
}

class VerticalWinogradFilter final : public Filter {
 public:
  VerticalWinogradFilter(const ConvWeights& weights, SharedWeights packed,
                         NonFiniteFallback fallback)
      : weights_(weights), packed_(std::move(packed)), fallback_(std::move(fallback)) {
    weights_.data = packed_.data<float>();
  }

  int64_t ScratchBytes(const ConvShape& /*shape*/, int /*workers*/) const override { return 0; }

  void Run(const ConvShape& shape, const ConvOperands& operands,
           Parallel& parallel) const override {
    const int64_t down = CeilDiv(shape.axes[0].output, 4);
    const int64_t across = CeilDiv(shape.axes[1].output, VerticalTile::kPixels);
    const int64_t work = 18 * weights_.inputs * weights_.outputs *
                         std::min(VerticalTile::kPixels, shape.axes[1].output);
    ForShares(parallel, shape.batch * down * across, (1 << 18) / work,
              [&](int64_t begin, int64_t end, int) {
                WorkMeter meter(parallel);
                for (int64_t i = begin; i < end && !meter.ShouldStop(work); ++i) {
                  const VerticalTile tile = {i / across / down, i / across % down * 4,
                                             i % across * VerticalTile::kPixels};
                  const bool finite = HWY_DYNAMIC_DISPATCH_T(kConvolveVerticalTile)(weights_, shape,
                                                                                    operands, tile);
                  if (!finite && operands.saw_non_finite != nullptr) {
                    operands.saw_non_finite->store(true, std::memory_order_relaxed);
                  }
                }
              });
  }

  absl::Status RunNonFinite(const ConvShape& shape, const ConvOperands& operands,
                            Parallel& parallel) const override {
    return fallback_.Run(*this, shape, operands, parallel);
  }

 private:
  // Its data is that of `packed_`.
  ConvWeights weights_;
  SharedWeights packed_;
  NonFiniteFallback fallback_;
};

}  // namespace

bool FitsVerticalWinograd(const ConvWeights& weights) {
  return weights.taps == 9 && weights.groups == 1 && weights.inputs > 1 &&
         weights.inputs <= VerticalTile::kMaxInputs && weights.outputs > 0 &&
         weights.outputs % kWinogradChannels == 0;
}

FilterOr PackVerticalWinograd(const ConvWeights& weights) {
  ASSIGN_OR_RETURN(const Buffer packed, Buffer::Allocate(VerticalWinogradBytes(weights)));
  HWY_DYNAMIC_DISPATCH_T(kTransformVerticalFilter)(weights, packed.data<float>());
  ASSIGN_OR_RETURN(NonFiniteFallback fallback, NonFiniteFallback::Make(weights));
  return std::make_shared<VerticalWinogradFilter>(weights, ShareWeights(packed),
                                                  std::move(fallback));
}

ConvCost CostOfVerticalWinograd(const ConvWeights& weights, int64_t images, int64_t height,
                                int64_t width) {
  // Transforming a column of four outputs takes as long as 16 multiplications.
  const double columns = static_cast<double>(images) * CeilDiv(height, 4) * RoundUp(width, 4);
  return {columns * (18 * weights.inputs + 16) * weights.outputs / PanelWidth(),
          VerticalWinogradBytes(weights)};
}

}  // namespace onnxd::simd
#endif
