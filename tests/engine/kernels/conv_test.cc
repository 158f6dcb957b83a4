#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/kernels/conv/filter.h"
#include "engine/kernels/conv/grouped.h"
#include "engine/kernels/conv/vertical_winograd.h"
#include "engine/kernels/conv/winograd.h"
#include "engine/kernels/elementwise/scale_shift.h"
#include "engine/kernels/image/pool_resize.h"
#include "tests/engine/kernels/kernel_testing.h"
#include "tests/engine/pretended_workers.h"

namespace onnxd::simd {
namespace {

struct Case {
  int64_t groups = 1;
  int64_t inputs = 1;
  int64_t outputs = 1;
  int64_t height = 9;
  int64_t width = 17;
  int64_t kernel = 3;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 1;
  bool residual = false;
  bool transposed = false;
  // If not 0, the weights are multiples of its inverse, so that a 16-bit type holds them.
  float weight_steps = 0;
  // Whether most of the input is zero.
  bool sparse = false;
};

WindowAxis AxisOf(const Case& c, int64_t size) {
  WindowAxis axis = {size, 0, c.kernel, c.stride, c.dilation, c.pad, c.pad};
  axis.output = c.transposed ? (size - 1) * c.stride + axis.span() - 2 * c.pad
                             : (size + 2 * c.pad - axis.span()) / c.stride + 1;
  return axis;
}

// Adds the convolution to `out`. Windows slide over the output of a transposed one.
void ScalarConvolve(const Case& c, const ConvShape& shape, const ConvWeights& w, const float* in,
                    std::vector<double>& out) {
  WindowAxis y = shape.axes[0];
  WindowAxis x = shape.axes[1];
  if (c.transposed) {
    std::swap(y.input, y.output);
    std::swap(x.input, x.output);
  }
  for (int64_t window = 0; window < shape.batch * y.output * x.output; ++window) {
    for (int64_t tap = 0; tap < w.taps; ++tap) {
      const int64_t row = y.start(window / x.output % y.output) + tap / c.kernel * c.dilation;
      const int64_t column = x.start(window % x.output) + tap % c.kernel * c.dilation;
      if (row < 0 || row >= y.input || column < 0 || column >= x.input) continue;
      const int64_t pixel = (window / x.output / y.output * y.input + row) * x.input + column;
      for (int64_t to = 0; to < w.out_channels(); ++to) {
        for (int64_t i = 0; i < w.inputs; ++i) {
          const int64_t from = to / w.outputs * w.inputs + i;
          const int64_t filter =
              c.transposed ? from * w.outputs + to % w.outputs : to * w.inputs + i;
          out[(c.transposed ? pixel : window) * w.out_channels() + to] +=
              in[(c.transposed ? window : pixel) * w.in_channels() + from] *
              w.data[filter * w.taps + tap];
        }
      }
    }
  }
}

void Check(const Case& c, absl::FunctionRef<FilterOr(const ConvWeights&)> pack) {
  const ConvShape shape = {2, {AxisOf(c, c.height), AxisOf(c, c.width)}};
  ConvWeights weights = {nullptr, c.groups, c.inputs, c.outputs, c.kernel * c.kernel};
  std::vector<float> values = RandomFloats(weights.out_channels() * c.inputs * weights.taps, 1);
  if (c.weight_steps != 0) {
    for (float& value : values) value = std::round(value * c.weight_steps) / c.weight_steps;
  }
  weights.data = values.data();
  std::vector<float> in = RandomFloats(shape.in_pixels() * weights.in_channels(), 2);
  if (c.sparse) std::ranges::replace_if(in, [](float value) { return value < 0.6f; }, 0.0f);
  const std::vector<float> bias = RandomFloats(weights.out_channels(), 3);
  const std::vector<float> residual = RandomFloats(shape.out_pixels() * weights.out_channels(), 4);
  std::vector<double> expected(residual.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    expected[i] = bias[i % bias.size()] + (c.residual ? residual[i] : 0.0);
  }
  ScalarConvolve(c, shape, weights, in.data(), expected);

  OnEveryTarget([&] {
    const auto filter = *pack(weights);
    Serial serial;
    ThreeWorkers three;
    PretendedWorkers many(64);
    for (Parallel* parallel : std::initializer_list<Parallel*>{&serial, &three, &many}) {
      const bool clamps = parallel == &serial;
      const Buffer scratch = *Buffer::Allocate(filter->ScratchBytes(shape, parallel->workers()));
      std::vector<float> out(expected.size(), NAN);
      filter->Run(shape,
                  {in.data(), out.data(), bias.data(), c.residual ? residual.data() : nullptr,
                   clamps ? Activation::Clip(-2, 3) : Activation::LeakyRelu(0.5f), scratch.data()},
                  *parallel);
      for (size_t i = 0; i < out.size(); ++i) {
        const double sum = expected[i];
        ASSERT_NEAR(out[i], clamps ? std::clamp(sum, -2.0, 3.0) : std::max(sum, sum / 2), 3e-4)
            << c.groups << " groups of " << c.inputs << " to " << c.outputs << ", kernel "
            << c.kernel << ", stride " << c.stride << ", element " << i;
      }
    }
  });
}

TEST(ConvTest, DirectMatchesAScalarLoop) {
  for (const Case& c : std::initializer_list<Case>{
           {.inputs = 3, .outputs = 20, .kernel = 7, .stride = 2, .pad = 3},
           {.inputs = 24, .outputs = 40, .kernel = 1, .pad = 0, .residual = true},
           {.inputs = 8, .outputs = 33, .kernel = 1, .stride = 2, .pad = 0},
           {.inputs = 5, .outputs = 7, .dilation = 2, .pad = 6},
           {.inputs = 40, .outputs = 2, .height = 70, .width = 120, .pad = 12, .residual = true},
           {.inputs = 500, .outputs = 17, .height = 5, .width = 5, .stride = 2, .residual = true},
           {.groups = 3, .inputs = 4, .outputs = 6, .residual = true},
           {.inputs = 70, .outputs = 140, .stride = 2, .residual = true, .sparse = true},
           {.inputs = 70, .outputs = 140, .stride = 2, .weight_steps = 1024, .sparse = true},
           {.groups = 2, .inputs = 75, .outputs = 99, .height = 2, .weight_steps = 128},
       }) {
    Check(c, PackDirect);
  }
}

TEST(ConvTest, DepthwiseMatchesAScalarLoop) {
  for (const int64_t kernel : {2, 3, 5, 7, 9}) {
    for (const int64_t stride : {1, 2}) {
      for (const int64_t groups : {3, 6, 12, 77}) {
        Check({.groups = groups, .kernel = kernel, .stride = stride, .pad = kernel / 2},
              PackDepthwise);
      }
    }
  }
  Check({.groups = 16, .height = 3, .width = 600, .pad = 4}, PackDepthwise);
  Check({.groups = 40, .dilation = 3}, PackDepthwise);
  Check({.groups = 17, .height = 1, .width = 253, .kernel = 5, .pad = 2}, PackDepthwise);
  Check({.groups = 17, .height = 10, .pad = 0}, PackDepthwise);
}

TEST(ConvTest, NarrowGroupsMatchAScalarLoop) {
  for (const int64_t width : {2, 4, 8, 16}) {
    for (Case c : std::initializer_list<Case>{
             {.groups = 9, .residual = true},
             {.groups = 8, .height = 2, .width = 130, .pad = 3},
             {.groups = 8, .stride = 2},
             {.groups = 11, .stride = 3, .dilation = 2, .residual = true},
         }) {
      c.inputs = c.outputs = width;
      Check(c, [](const ConvWeights& weights) {
        return HasNarrowGroups(weights) ? PackNarrowGroups(weights) : PackDirect(weights);
      });
    }
  }
}

TEST(ConvTest, WinogradMatchesAScalarLoop) {
  for (const auto& [tile, stride] : {std::pair(2, 1), std::pair(4, 1), std::pair(2, 2)}) {
    for (Case c : std::initializer_list<Case>{
             {.inputs = 16, .outputs = 16, .height = 70, .width = 61},
             {.inputs = 21, .outputs = 37, .pad = 0, .residual = true},
             {.inputs = 32, .outputs = 24, .height = 1, .width = 2, .pad = 2},
             {.inputs = 16, .outputs = 101, .height = 5, .residual = true},
             {.groups = 8, .inputs = 4, .outputs = 4},
             {.groups = 3, .inputs = 6, .outputs = 18},
         }) {
      c.stride = stride;
      Check(c, [&](const ConvWeights& weights) { return PackWinograd(weights, tile, stride); });
    }
  }
}

TEST(ConvTest, VerticalWinogradMatchesAScalarLoop) {
  for (const Case& c : std::initializer_list<Case>{
           {.inputs = 3, .outputs = 32, .height = 14, .width = 133},
           {.inputs = 8, .outputs = 16, .width = 66, .pad = 0, .residual = true},
           {.inputs = 2, .outputs = 48, .height = 1, .width = 2, .pad = 7},
       }) {
    Check(c, PackVerticalWinograd);
  }
}

TEST(ConvTest, TransposedMatchesAScalarLoop) {
  for (Case c : std::initializer_list<Case>{
           {.inputs = 9, .outputs = 35, .kernel = 4, .stride = 2},
           {.inputs = 2, .outputs = 80, .height = 150, .width = 24, .kernel = 4, .stride = 2},
           {.inputs = 3, .outputs = 3, .kernel = 2, .stride = 3, .pad = 0},
           {.groups = 2, .inputs = 3, .outputs = 5, .stride = 4, .dilation = 6},
       }) {
    c.transposed = true;
    Check(c, PackTransposed);
  }
}

template <typename T>
void CheckLargest() {
  constexpr int64_t kChannels = 341;
  std::vector<T> in;
  for (const float value : RandomFloats(3 * kChannels, 1))
    in.push_back(static_cast<T>(value * 60 + 60));
  const PixelWindow windows[] = {{0, 2}, {kChannels, 2}};
  const PoolResizeAxis axis = {windows, kChannels};
  OnEveryTarget([&] {
    Serial serial;
    std::vector<T> out(2 * kChannels);
    PoolResizePixels({PoolResize::Kind::kMax, DTypeOf<T>(), 1, 0, {&axis, 1}, kChannels}, in.data(),
                     out.data(), serial);
    for (size_t i = 0; i < out.size(); ++i) ASSERT_EQ(out[i], std::max(in[i], in[i + kChannels]));
  });
}

TEST(BlendTest, TakesTheLargestOfEachType) {
  CheckLargest<float>();
  CheckLargest<int8_t>();
  CheckLargest<uint8_t>();
}

TEST(ScaleShiftTest, MatchesAScalarLoopInEitherLayout) {
  const std::vector<float> in = RandomFloats(2 * 19 * 21, 1);
  const std::vector<float> scale = RandomFloats(19, 2);
  const std::vector<float> shift = RandomFloats(19, 3);
  OnEveryTarget([&] {
    for (const AxisSplit split : {AxisSplit{2, 19, 21}, AxisSplit{42, 19, 1}}) {
      ThreeWorkers workers;
      std::vector<float> out(in.size());
      ScaleShift(in.data(), split, scale.data(), shift.data(), Activation::Relu(), out.data(),
                 workers);
      for (size_t i = 0; i < out.size(); ++i) {
        const size_t c = i / split.inner % split.size;
        ASSERT_NEAR(out[i], std::max(in[i] * scale[c] + shift[c], 0.0f), 1e-6);
      }
    }
  });
}

}  // namespace
}  // namespace onnxd::simd
