#include "engine/kernels/int8/winograd.h"

#include <vector>

#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

std::vector<uint8_t> RandomBytes(int64_t count, int seed) {
  std::vector<uint8_t> bytes;
  for (const float x : RandomFloats(count, seed)) bytes.push_back(static_cast<int>(x * 128 + 127));
  return bytes;
}

WindowAxis Axis(int64_t input, int64_t pad_begin, int64_t pad_end) {
  return {input, input + pad_begin + pad_end - 2, 3, 1, 1, pad_begin, pad_end};
}

struct Conv3x3 {
  int Pixel(uint8_t byte) const { return (byte ^ input.flip()) - input.unsigned_zero(); }
  Int8Matrix Matrix() const { return {weights.data(), true, 9 * channels, outputs, outputs, 1}; }

  std::vector<int32_t> Expected() const {
    const WindowAxis y = axes[0];
    const WindowAxis x = axes[1];
    std::vector<int32_t> sums(rows * outputs);
    for (int64_t pixel = 0; pixel < rows; ++pixel) {
      for (int64_t k = 0; k < 9 * channels; ++k) {
        const int64_t row = y.start(pixel / x.output % y.output) + k / channels / 3;
        const int64_t column = x.start(pixel % x.output) + k / channels % 3;
        if (row < 0 || row >= y.input || column < 0 || column >= x.input) continue;
        const int64_t at = (pixel / x.output / y.output * y.input + row) * x.input + column;
        const int value = Pixel(image[at * channels + k % channels]);
        for (int64_t n = 0; n < outputs; ++n) {
          sums[pixel * outputs + n] += value * static_cast<int8_t>(weights[k * outputs + n]);
        }
      }
    }
    return sums;
  }

  // Runs Winograd's algorithm whether it pays or not.
  std::vector<int32_t> Run(Int8Method method) const {
    PackedInt8 b = *PackedInt8::Pack(Matrix(), Int8Spread::kAny, method);
    b.winograd = *PackInt8Winograd(Matrix());
    const int64_t tiles = CountWinogradTiles(images, axes[0].output, axes[1].output);
    const Buffer terms = *Buffer::Allocate(TermBytes(outputs));
    const Buffer scratch =
        *Buffer::Allocate(Int8WinogradScratchBytes({rows, b.k, outputs, false, tiles}, 3));
    std::vector<int32_t> sums(rows * outputs);
    const Int8GemmArgs args = {.rows = rows,
                               .a = image.data(),
                               .a_stride = channels,
                               .axes = axes,
                               .a_quantization = input,
                               .b = &b,
                               .c = sums.data(),
                               .c_stride = outputs};
    ThreeWorkers parallel;
    RunInt8Winograd(args, ComputeTerms(args, terms.data()), scratch.data(), parallel);
    return sums;
  }

  void ExpectExactSums() const {
    const std::vector<int32_t> sums = Expected();
    OnEveryTarget([&] {
      for (const Int8Method method : UsableInt8Methods()) EXPECT_EQ(Run(method), sums);
    });
  }

  int64_t images;
  WindowAxes axes;
  int64_t channels;
  int64_t outputs;
  Int8Quantization input = {};
  int64_t rows = images * axes[0].output * axes[1].output;
  std::vector<uint8_t> image = RandomBytes(images * axes[0].input * axes[1].input * channels, 1);
  std::vector<uint8_t> weights = RandomBytes(9 * channels * outputs, 2);
};

TEST(Int8WinogradTest, SumsAreExactForAnyPaddingAndSize) {
  Conv3x3{1, {Axis(1, 1, 1), Axis(1, 1, 1)}, 1, 1}.ExpectExactSums();
  Conv3x3{2, {Axis(9, 0, 2), Axis(37, 1, 0)}, 33, 21, {1, 77}}.ExpectExactSums();
  Conv3x3{1, {Axis(8, 5, 0), Axis(13, 0, 0)}, 64, 150, {1, -9, true}}.ExpectExactSums();
  Conv3x3{3, {Axis(20, 1, 1), Axis(20, 1, 1)}, 7, 64, {1, -128, true}}.ExpectExactSums();
}

// Each pattern of extreme pixels along the two axes, which drives some transformed value to its
// limit.
TEST(Int8WinogradTest, SumsAreExactAtTheLimitsOfTheTransforms) {
  Conv3x3 conv = {64, {Axis(6, 0, 0), Axis(6, 0, 0)}, 2, 2};
  for (int64_t i = 0; i < std::ssize(conv.image); ++i) {
    const int64_t pattern = i / 72;
    conv.image[i] = (pattern >> (i / 12 % 6) ^ pattern >> (i / 2 % 6) ^ i) % 2 == 0 ? 255 : 0;
  }
  for (size_t i = 0; i < conv.weights.size(); ++i) conv.weights[i] = i % 2 == 0 ? 0x80 : 0x7f;
  conv.ExpectExactSums();
}

// 255 * 128 * 9 * 114 is just under 2^25.
TEST(Int8WinogradTest, WeightsWhoseSumsCouldWrapAroundAreRefused) {
  for (const int64_t channels : {114, 115}) {
    Conv3x3 conv = {1, {Axis(6, 1, 1), Axis(6, 1, 1)}, channels, 2};
    std::ranges::fill(conv.image, 255);
    for (size_t i = 0; i < conv.weights.size(); ++i) conv.weights[i] = i % 2 == 0 ? 0x7f : 0x80;
    ASSERT_EQ(PackInt8Winograd(conv.Matrix())->size() > 0, channels == 114);
    if (channels == 114) conv.ExpectExactSums();
  }
}

}  // namespace
}  // namespace onnxd::simd
