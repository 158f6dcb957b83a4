// The kernels for what stands before and after a convolution.
#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/kernels/conv/prologue.h"
#include "engine/kernels/reduction/group_norm.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

void CheckPrologue(int64_t pixels, bool gates) {
  const PointwiseShape shape = {3, pixels, 2 + 7 + 181, 5};
  const int64_t rows = shape.images * pixels;
  std::vector<std::vector<float>> images;
  std::vector<ConvPrologue::Part> parts;
  for (const int channels : {2, 7, 181}) {
    parts.push_back(
        {images.emplace_back(RandomFloats(rows * channels, channels)).data(), channels});
  }
  const std::vector<float> scale = RandomFloats(shape.images * shape.in_channels, 1);
  const std::vector<float> shift = RandomFloats(shape.in_channels, 3);
  const std::vector<float> weights = RandomFloats(shape.out_channels * shape.in_channels, 4);
  const std::vector<float> residual = RandomFloats(rows * shape.out_channels, 5);

  std::vector<double> expected(residual.begin(), residual.end());
  for (int64_t row = 0; row < rows; ++row) {
    int64_t c = 0;
    for (const ConvPrologue::Part& part : parts) {
      for (int64_t i = 0; i < part.channels; ++i, ++c) {
        double x = part.data[row * part.channels + i];
        x = gates ? x * scale[row / pixels * shape.in_channels + c] : x * scale[c] + shift[c];
        x = std::max(x, gates ? x / 2 : 0);
        for (int64_t to = 0; to < shape.out_channels; ++to) {
          expected[row * shape.out_channels + to] += x * weights[to * shape.in_channels + c];
        }
      }
    }
  }
  OnEveryTarget([&] {
    const auto filter = *PackDirect({weights.data(), 1, shape.in_channels, shape.out_channels});
    ThreeWorkers workers;
    const Buffer scratch = *Buffer::Allocate(PrologueScratchBytes(shape, workers.workers()));
    std::vector<float> out = residual;
    RunWithPrologue({parts, scale.data(), gates ? nullptr : shift.data(), gates,
                     gates ? Activation::LeakyRelu(0.5f) : Activation::Relu()},
                    *filter, shape,
                    {.out = out.data(), .residual = out.data(), .scratch = scratch.data()},
                    workers);
    for (size_t i = 0; i < out.size(); ++i) ASSERT_NEAR(out[i], expected[i], 5e-5) << i;
  });
}

TEST(ConvPrologueTest, MatchesAScalarLoop) {
  for (const int64_t pixels : {1, 50, 233}) {
    for (const bool gates : {false, true}) CheckPrologue(pixels, gates);
  }
}

void CheckGroupNorm(const GroupNormalization& norm, float offset) {
  std::vector<float> in = RandomFloats(norm.images * norm.pixels * norm.channels, 1);
  for (size_t i = 0; i < in.size(); ++i) in[i] += offset + static_cast<float>(i) / in.size();
  const std::vector<float> scale = RandomFloats(norm.channels, 2);
  const std::vector<float> bias = RandomFloats(norm.channels, 3);
  const int64_t members = norm.channels / norm.groups;
  const auto group_of = [&](int64_t i) {
    return i / norm.channels / norm.pixels * norm.groups + i % norm.channels / members;
  };
  const auto count = static_cast<double>(members * norm.pixels);
  std::vector<double> means(norm.images * norm.groups);
  std::vector<double> variances(means.size());
  for (int64_t i = 0; i < std::ssize(in); ++i) means[group_of(i)] += in[i] / count;
  for (int64_t i = 0; i < std::ssize(in); ++i) {
    variances[group_of(i)] += std::pow(in[i] - means[group_of(i)], 2) / count;
  }
  OnEveryTarget([&] {
    ThreeWorkers workers;
    const Buffer scratch = *Buffer::Allocate(norm.ScratchBytes());
    std::vector<float> out = in;
    norm.Run(out.data(), scale.data(), bias.data(), out.data(), scratch.data(), workers);
    for (int64_t i = 0; i < std::ssize(in); ++i) {
      const double deviation = std::sqrt(variances[group_of(i)] + norm.epsilon);
      const double y = (in[i] - means[group_of(i)]) / deviation * scale[i % norm.channels] +
                       bias[i % norm.channels];
      ASSERT_NEAR(out[i], std::max(y, y * norm.activation.alpha), 5e-5) << i;
    }
  });
}

TEST(GroupNormTest, MatchesAScalarLoop) {
  CheckGroupNorm({2, 1, 8, 2, 0.1f, Activation::Relu()}, 0);
  CheckGroupNorm({2, 135, 39, 3, 1e-5f, Activation::LeakyRelu(0.5f)}, 0);
  CheckGroupNorm({3, 700, 22, 22, 1e-5f, Activation::Relu()}, 0);
  CheckGroupNorm({1, 999, 64, 1, 1e-5f, Activation::Relu()}, 100);
}

}  // namespace
}  // namespace onnxd::simd
