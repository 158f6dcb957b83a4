// The weights of the int8 Winograd convolution, and when they pay. See winograd.h.
#include <algorithm>
#include <array>

#include "engine/base/status.h"
#include "engine/kernels/int8/winograd.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {
namespace {

// Two channels of a group of columns.
using WeightPairs = std::array<int16_t, 2 * kWinogradGroupColumns>;

int64_t Int8WinogradBytes(int64_t channels, int64_t columns) {
  return kWinogradPoints * RoundUp(channels, 2) * RoundUp(columns, kInt8StripColumns) * 2;
}

bool SumsFitIn26Bits(const Int8Matrix& b) {
  for (int64_t column = 0; column < b.columns; ++column) {
    int64_t positive = 0;
    int64_t negative = 0;
    for (int64_t k = 0; k < b.k; ++k) {
      const int weight = b.SignedAt(k, column);
      positive += std::max(weight, 0);
      negative += std::max(-weight, 0);
    }
    if (255 * std::max(positive, negative) >= 1 << 25) return false;
  }
  return true;
}

// The last row should be 24 g2. It leaves a factor of 4 to the output's transform, to fit in int16.
std::array<WeightPairs, 6> TransformTaps(const WeightPairs& g0, const WeightPairs& g1,
                                         const WeightPairs& g2) {
  std::array<WeightPairs, 6> out;
  for (size_t i = 0; i < g0.size(); ++i) {
    out[0][i] = static_cast<int16_t>(6 * g0[i]);
    out[1][i] = static_cast<int16_t>(-4 * (g0[i] + g1[i] + g2[i]));
    out[2][i] = static_cast<int16_t>(-4 * (g0[i] - g1[i] + g2[i]));
    out[3][i] = static_cast<int16_t>(g0[i] + 2 * g1[i] + 4 * g2[i]);
    out[4][i] = static_cast<int16_t>(g0[i] - 2 * g1[i] + 4 * g2[i]);
    out[5][i] = static_cast<int16_t>(6 * g2[i]);
  }
  return out;
}

void TransformPairs(const Int8Matrix& b, int64_t channel, int64_t column, WeightPairs* to,
                    int64_t point_stride) {
  const int64_t channels = b.k / 9;
  WeightPairs taps[9] = {};
  for (int64_t n = 0; n < std::min(kWinogradGroupColumns, b.columns - column); ++n) {
    for (int64_t c = 0; c < std::min<int64_t>(2, channels - channel); ++c) {
      for (int tap = 0; tap < 9; ++tap) {
        taps[tap][2 * n + c] =
            static_cast<int16_t>(b.SignedAt(tap * channels + channel + c, column + n));
      }
    }
  }
  std::array<WeightPairs, 6> down[3];
  for (int x = 0; x < 3; ++x) down[x] = TransformTaps(taps[x], taps[3 + x], taps[6 + x]);
  for (int y = 0; y < 6; ++y) {
    const std::array<WeightPairs, 6> points = TransformTaps(down[0][y], down[1][y], down[2][y]);
    for (int x = 0; x < 6; ++x) to[(6 * y + x) * point_stride] = points[x];
  }
}

}  // namespace

int64_t CountWinogradTiles(int64_t images, int64_t height, int64_t width) {
  return MultiplySizes(MultiplySizes(images, CeilDiv(height, 4)), CeilDiv(width, 4));
}

Int8WinogradCost CostOfInt8Winograd(const Int8GemmShape& shape, Int8Method method) {
  // More channels would not let a block of tiles stay in the L2 cache.
  constexpr int64_t kMaxChannels = 512;
  const int64_t channels = shape.k / 9;
  if (channels == 0 || channels > kMaxChannels || shape.winograd_tiles < 12) return {};
#ifndef __x86_64__
  if (method != Int8Method::kPairs) return {};  // Arm's dot products are 4 times as fast as int16.
#endif
  const bool has_dots = method != Int8Method::kPairs;
  const auto inputs = static_cast<double>(channels);
  const auto outputs = static_cast<double>(shape.columns);
  const auto padded = static_cast<double>(
      RoundUp(shape.columns, has_dots ? kInt8StripColumns : kWinogradGroupColumns));
  const double products = kWinogradPoints * inputs * padded * (has_dots ? 2 : 1.5);
  const double transforms = (400 * inputs + 800 * padded) * (has_dots ? 1 : 0.6);
  const double direct = static_cast<double>(shape.rows) * 9 * inputs * outputs;
  const double cost = static_cast<double>(shape.winograd_tiles) * (products + transforms);
  // The margin is for reading the larger weights, and for the zeros that the direct algorithm
  // skips.
  return {cost < 0.68 * direct ? direct - cost : 0, Int8WinogradBytes(channels, shape.columns)};
}

absl::StatusOr<SharedWeights> PackInt8Winograd(const Int8Matrix& b) {
  if (!SumsFitIn26Bits(b)) return SharedWeights();
  constexpr int64_t kGroups = kInt8StripColumns / kWinogradGroupColumns;
  const int64_t pairs = CeilDiv(b.k / 9, 2);
  ASSIGN_OR_RETURN(const Buffer packed, Buffer::Allocate(Int8WinogradBytes(b.k / 9, b.columns)));
  for (int64_t group = 0; group < CeilDiv(b.columns, kInt8StripColumns) * kGroups; ++group) {
    WeightPairs* to = packed.data<WeightPairs>() +
                      (group / kGroups * kWinogradPoints * kGroups + group % kGroups) * pairs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      TransformPairs(b, 2 * pair, group * kWinogradGroupColumns, to + pair, kGroups * pairs);
    }
  }
  return ShareWeights(packed);
}

}  // namespace onnxd::simd
