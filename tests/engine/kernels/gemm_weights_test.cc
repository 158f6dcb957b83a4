// The GEMM's paths that depend on the values: 16-bit weights, and skipped zeros.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/gemm/paired.h"
#include "engine/kernels/gemm/skip_zeros.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

using enum WeightType;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// These describe the one target that OnEveryTarget has selected. A better target has a lower bit.
bool ConvertsFloat16() { return (hwy::SupportedTargets() & HWY_SSE2) == 0; }
bool SkipsZeros() { return hwy::SupportedTargets() <= HWY_AVX2; }

// Random weights that `type` holds exactly, and no narrower type does.
std::vector<float> WeightsOf(WeightType type, int64_t count) {
  const uint32_t kept = type == kFloat32 ? ~0U : type == kFloat16 ? ~0x1FFFU : ~0xFFFFU;
  std::vector<float> values = RandomFloats(count, 2);
  for (float& value : values) value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & kept);
  return values;
}

// About 4 values in 5 are zero.
std::vector<float> SparseFloats(int64_t count) {
  std::vector<float> values = RandomFloats(count, 1);
  for (float& value : values) value = std::abs(value) < 0.8f ? 0 : value;
  return values;
}

struct Product {
  int64_t rows;
  int64_t k;
  int64_t columns;
  // If more than 1, each row of A is read in this many segments, last one first.
  int64_t segments = 1;
};

// Compares the constant weights' result with a scalar loop, and requires it to equal the result of
// the dense float32 kernels. `variant` picks the layout of B and the parts of the epilogue.
void Check(const Product& p, WeightType type, bool sparse, int variant) {
  SCOPED_TRACE(testing::Message() << p.rows << "x" << p.k << "x" << p.columns << " type "
                                  << static_cast<int>(type) << " variant " << variant);
  const std::vector<float> a = sparse ? SparseFloats(p.rows * p.k) : RandomFloats(p.rows * p.k, 1);
  const std::vector<float> b = WeightsOf(type, p.k * p.columns);
  const std::vector<float> bias = RandomFloats(p.columns, 3);
  const std::vector<float> before = RandomFloats(p.rows * p.columns, 4);
  const MatrixB matrix = variant % 2 == 0 ? MatrixB{b.data(), p.k, p.columns, p.columns, 1}
                                          : MatrixB{b.data(), p.k, p.columns, 1, p.k};
  const int64_t length = p.k / p.segments;
  std::vector<int64_t> segments;
  for (int64_t i = p.segments; i-- > 0;) segments.push_back(i * length);
  const bool adds = variant % 3 != 0;
  const float alpha = variant % 5 == 1 ? 0.5f : 1;
  const float slope = variant % 4 < 2 ? 0 : 0.25f;

  std::vector<float> expected(before.size());
  for (int64_t i = 0; i < p.rows * p.columns; ++i) {
    const float* weight = b.data() + i % p.columns * matrix.column_stride;
    double sum = 0;
    for (const int64_t segment : segments) {
      const float* from = a.data() + i / p.columns * p.k + segment;
      for (int64_t k = 0; k < length; ++k) sum += from[k] * weight[k * matrix.k_stride];
      if (segment != 0) weight += length * matrix.k_stride;
    }
    sum = alpha * sum + (adds ? bias[i % p.columns] + before[i] : 0);
    expected[i] = static_cast<float>(std::max(sum, slope * sum));
  }

  OnEveryTarget([&] {
    const PackedWeights weights = *PackedWeights::Pack(matrix);
    const WeightType stored = type == kFloat16 && !ConvertsFloat16() ? kFloat32 : type;
    ASSERT_EQ(weights.format.type, stored);
    const int64_t padded = RoundUp(p.columns, PanelWidth());
    const int64_t sums = weights.sums.panel_stride * (padded / PanelWidth());
    EXPECT_EQ(weights.memory.size(),
              RoundUp(p.k * padded * (stored == kFloat32 ? 4 : 2), kAlignment) + 4 * sums);
    std::vector<float> c = before;
    GemmArgs args = {p.rows,
                     a.data(),
                     p.k,
                     weights,
                     c.data(),
                     p.columns,
                     {alpha, adds ? bias.data() : nullptr, adds ? c.data() : nullptr, p.columns,
                      slope == 0 ? Activation::Relu() : Activation::LeakyRelu(slope)},
                     nullptr,
                     segments};
    ASSERT_EQ(PaysToSkipZeros(args), sparse && SkipsZeros());
    ThreeWorkers workers;
    Gemm(args, workers);
    for (size_t i = 0; i < c.size(); ++i) ASSERT_NEAR(c[i], expected[i], 1e-7 * p.k) << i;

    if (!sparse && PairedCost(args) < 1) return;  // Pairs round differently.
    std::ranges::copy(before, c.begin());
    Gemm(args);
    const std::vector<float> fast = c;
    std::ranges::copy(before, c.begin());
    std::vector<float> plain(PackedSize(p.k, p.columns));
    args.b = PackB(matrix, plain.data());
    Gemm(args);
    EXPECT_TRUE(fast == c);
  });
}

TEST(HalfWeightsTest, TakeHalfTheMemoryAndChangeNoResult) {
  int variant = 0;
  for (const WeightType type : {kBFloat16, kFloat16}) {
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 25, 26, 31}) {
      Check({rows, 263, rows % 2 == 0 ? 272 : 251}, type, false, variant++);
    }
    Check({27, 4500, 70}, type, false, variant++);
    Check({13, 9000, 9, 2}, type, false, variant++);
    Check({400, 900, 75, 9}, type, false, variant++);
  }
}

TEST(HalfWeightsTest, OneValueDecidesTheType) {
  constexpr int64_t kK = 257;
  constexpr int64_t kColumns = 259;
  struct Case {
    WeightType others;
    float value;
    WeightType type;
  };
  const Case cases[] = {{kBFloat16, 1e-3f, kFloat32},      {kBFloat16, 0x1p100f, kBFloat16},
                        {kBFloat16, 0x1p-130f, kBFloat16}, {kBFloat16, -kInfinity, kBFloat16},
                        {kBFloat16, 1025, kFloat16},       {kFloat16, 65504, kFloat16},
                        {kFloat16, 65536, kFloat32},       {kFloat16, 0x1p-24f, kFloat16},
                        {kFloat16, 0x1.8p-24f, kFloat32},  {kFloat16, kInfinity, kFloat16},
                        {kFloat16, 2049, kFloat32}};
  OnEveryTarget([&] {
    for (const Case& c : cases) {
      SCOPED_TRACE(c.value);
      std::vector<float> b = WeightsOf(c.others, kK * kColumns);
      b.back() = c.value;
      const PackedWeights weights = *PackedWeights::Pack({b.data(), kK, kColumns, kColumns, 1});
      EXPECT_EQ(weights.format.type, c.type == kFloat16 && !ConvertsFloat16() ? kFloat32 : c.type);
      EXPECT_EQ(weights.format.finite, std::isfinite(c.value));
      std::vector<float> last_row(kK);
      last_row.back() = 1;
      std::vector<float> result(kColumns);
      Gemm({1, last_row.data(), kK, weights, result.data(), kColumns});
      EXPECT_TRUE(std::equal(result.begin(), result.end(), b.end() - kColumns));
    }
  });
}

TEST(SkipZerosTest, ChangesNoResult) {
  int variant = 0;
  for (const WeightType type : {kFloat32, kBFloat16, kFloat16}) {
    Check({30, 263, 277}, type, true, variant++);
    Check({33, 2200, 128}, type, true, variant++);
    Check({40, 9 * 61, 131, 9}, type, true, variant++);
  }
  Check({300, 64, 384}, kFloat32, true, variant++);
  Check({70, 32, 128}, kFloat32, true, variant++);
  // One row has a kernel of its own.
  Check({1, 1100, 300}, kFloat32, true, variant++);
  Check({1, 70, 4300}, kFloat32, true, variant++);
  Check({1, 9 * 61, 520, 9}, kFloat32, true, variant++);
}

TEST(SkipZerosTest, NanAndInfinityGoWhereTheyWouldWithoutIt) {
  constexpr int64_t kRows = 50;
  constexpr int64_t kSize = 128;
  OnEveryTarget([] {
    std::vector<float> a = SparseFloats(kRows * kSize);
    std::vector<float> b = WeightsOf(kFloat32, kSize * kSize);
    const auto multiply = [&] {
      const PackedWeights weights = *PackedWeights::Pack({b.data(), kSize, kSize, kSize, 1});
      std::vector<float> c(kRows * kSize);
      Gemm({kRows, a.data(), kSize, weights, c.data(), kSize});
      return c;
    };
    const std::vector<float> clean = multiply();

    a[3 * kSize + 70] = NAN;
    a[4 * kSize + 5] = kInfinity;
    std::vector<float> c = multiply();
    for (int64_t i = 0; i < kRows * kSize; ++i) {
      const int64_t row = i / kSize;
      ASSERT_TRUE(row == 3   ? std::isnan(c[i])
                  : row == 4 ? !std::isfinite(c[i])
                             : c[i] == clean[i])
          << i;
    }

    a = SparseFloats(kRows * kSize);
    b[9 * kSize + 77] = kInfinity;
    c = multiply();
    for (int64_t row = 0; row < kRows; ++row) {
      const float sum = c[row * kSize + 77];
      ASSERT_TRUE(a[row * kSize + 9] == 0 ? std::isnan(sum) : std::isinf(sum)) << row;
    }
  });
}

}  // namespace
}  // namespace onnxd::simd
