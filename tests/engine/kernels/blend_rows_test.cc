#include "engine/kernels/image/blend_rows.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

TEST(BlendRowsTest, RoundsAndClampsAtEveryLength) {
  constexpr int64_t kStride = 151;
  constexpr int32_t kOne = 1 << kBlendWeightBits;
  const std::vector<int32_t> weights = {-kOne / 4, kOne, kOne / 2, -kOne / 4};
  std::minstd_rand random(1);
  std::vector<uint8_t> rows(weights.size() * kStride);
  for (uint8_t& sample : rows) sample = static_cast<uint8_t>(random() >> 8);

  OnEveryTarget([&] {
    for (int64_t count = 0; count <= kStride; ++count) {
      std::vector<uint8_t> wanted(kStride + 1, 7);
      std::vector<uint8_t> actual = wanted;
      for (int64_t i = 0; i < count; ++i) {
        double sum = 0;
        for (size_t r = 0; r < weights.size(); ++r)
          sum += static_cast<double>(weights[r]) / kOne * rows[r * kStride + i];
        wanted[i] = static_cast<uint8_t>(std::clamp(std::floor(sum + 0.5), 0.0, 255.0));
      }
      BlendRows(rows.data(), kStride, weights, count, actual.data());
      ASSERT_EQ(actual, wanted) << count;
    }
  });
}

}  // namespace
}  // namespace onnxd::simd
