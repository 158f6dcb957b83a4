#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/kernels/int8/gemm.h"
#include "engine/kernels/int8/im2col.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

constexpr int64_t kImages = 2;

std::vector<uint8_t> RandomBytes(int64_t count, int seed) {
  std::vector<uint8_t> bytes;
  for (const float x : RandomFloats(count, seed)) bytes.push_back(static_cast<int>(x * 128 + 127));
  return bytes;
}

struct Depthwise {
  WindowAxis Axis(int64_t size) const {
    WindowAxis axis = {size, 0, kernel, stride, pad == 12 ? 2 : 1, pad, pad};
    axis.output = (size + 2 * pad - axis.span()) / stride + 1;
    return axis;
  }
  int Number(uint8_t byte) const { return is_signed ? static_cast<int8_t>(byte) : byte; }

  // The scales are powers of two, so that every step is exact.
  std::vector<uint8_t> Expected() const {
    const WindowAxis y = axes[0];
    const WindowAxis x = axes[1];
    std::vector<uint8_t> out;
    for (int64_t i = 0; i < rows * channels; ++i) {
      const int64_t c = i % channels;
      const int64_t pixel = i / channels;
      int sum = 0;
      for (int64_t tap = 0; tap < kernel * kernel; ++tap) {
        const int64_t row = y.start(pixel / x.output % y.output) + tap / kernel * y.dilation;
        const int64_t column = x.start(pixel % x.output) + tap % kernel * x.dilation;
        if (row < 0 || row >= y.input || column < 0 || column >= x.input) continue;
        const int64_t at = (pixel / x.output / y.output * y.input + row) * x.input + column;
        sum += (Number(image[at * channels + c]) - kImageZero) *
               (Number(weights[tap * channels + c]) - Number(weight_zeros[c]));
      }
      const float steps = std::rint(std::max(static_cast<float>(sum) / 512 + kBias, -40.0f));
      out.push_back(static_cast<int>(std::min(steps + kOutputZero, is_signed ? 127.0f : 255.0f)));
    }
    return out;
  }

  std::vector<uint8_t> Run() const {
    const int64_t taps = kernel * kernel;
    const PackedInt8 packed =
        *PackedInt8::PackDepthwise({weights.data(), is_signed, taps, channels, channels, 1});
    const Buffer scratch = *Buffer::Allocate(Int8GemmScratchBytes({rows, taps, channels, true}, 3));
    const Int8Images images = {image.data(), image.data() + image.size(), channels, channels,
                               kImageZero};
    std::vector<uint8_t> out(rows * channels);
    ThreeWorkers parallel;
    Int8Gemm({.rows = rows,
              .a = image.data(),
              .a_stride = channels,
              .locate = [&](int64_t first, int64_t count, const uint8_t** to,
                            int64_t step) { LocatePatches(images, axes, first, count, to, step); },
              .axes = axes,
              .a_quantization = {1.0f / 512, kImageZero, is_signed},
              .b = &packed,
              .b_zeros = {weight_zeros.data(), true},
              .c = out.data(),
              .c_stride = channels,
              .epilogue = {.type = is_signed ? DType::kInt8 : DType::kUint8,
                           .bias = {&kBias},
                           .activation = Activation::Clip(-40, 1000),
                           .output = {1, kOutputZero, is_signed}}},
             scratch.data(), parallel);
    return out;
  }

  static constexpr int kImageZero = 11;
  static constexpr int kOutputZero = 50;
  static constexpr float kBias = 2.5f;

  int64_t channels;
  int64_t kernel;
  int64_t stride;
  int64_t pad;
  bool is_signed;
  WindowAxes axes = {Axis(10), Axis(31)};
  int64_t rows = kImages * axes[0].output * axes[1].output;
  std::vector<uint8_t> image = RandomBytes(kImages * axes[0].input * axes[1].input * channels, 1);
  std::vector<uint8_t> weights = RandomBytes(kernel * kernel * channels, 2);
  // Mostly symmetric weights, which have a faster kernel.
  std::vector<uint8_t> weight_zeros = channels == 3
                                          ? RandomBytes(channels, 3)
                                          : std::vector<uint8_t>(channels, is_signed ? 0 : 128);
};

TEST(Int8DepthwiseTest, MatchesAScalarLoopExactly) {
  for (const int64_t kernel : {1, 3, 5, 9}) {
    for (const int64_t stride : {1, 2, 3}) {
      for (const auto& [channels, pad] : {std::pair(3, 1), {16, 0}, {101, 2}, {5, 12}}) {
        for (const bool is_signed : {false, true}) {
          SCOPED_TRACE(testing::Message() << kernel << " " << stride << " " << channels);
          const Depthwise depthwise = {channels, kernel, stride, pad, is_signed};
          const std::vector<uint8_t> expected = depthwise.Expected();
          OnEveryTarget([&] { EXPECT_EQ(depthwise.Run(), expected); });
        }
      }
    }
  }
}

TEST(Int8DepthwiseTest, SlidesAlongLinesOfAnyLength) {
  for (const int64_t width : {1, 2, 3, 261}) {
    for (const int64_t stride : {1, 2}) {
      for (const int64_t pad : {1, 4}) {
        const Depthwise sizes = {1, 3, stride, pad, false};
        WindowAxes axes = {sizes.Axis(2), sizes.Axis(width)};
        const Depthwise depthwise = {72, 3, stride, pad, stride == 2, std::move(axes)};
        const std::vector<uint8_t> expected = depthwise.Expected();
        OnEveryTarget([&] { EXPECT_EQ(depthwise.Run(), expected) << width << " " << stride; });
      }
    }
  }
}

}  // namespace
}  // namespace onnxd::simd
