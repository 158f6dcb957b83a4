// The GEMM in bfloat16, against a scalar loop on operands that were rounded by hand.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "engine/kernels/gemm/bf16.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/weights/packing_scope.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

// To nearest even, where the target multiplies bfloat16.
double Operand(float value) {
  if (!HasFastBf16()) return value;
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

PackedWeights PackForBf16(const MatrixB& b) {
  ThreeWorkers workers;
  const PackingScope scope(workers, Precision::kBFloat16);
  return *PackedWeights::Pack(b);
}

struct Product {
  int64_t rows;
  int64_t k;
  int64_t columns;
  // If more than 1, each row of A is read in this many segments, last one first.
  int64_t segments = 1;
  bool mostly_zeros = false;
};

// `variant` picks the layout of B and the parts of the epilogue.
void Check(const Product& p, int variant) {
  SCOPED_TRACE(testing::Message() << p.rows << "x" << p.k << "x" << p.columns << " " << variant);
  std::vector<float> a = RandomFloats(p.rows * p.k, 1);
  for (float& value : a) value = p.mostly_zeros && std::abs(value) < 0.93f ? 0 : value;
  const std::vector<float> b = RandomFloats(p.k * p.columns, 2);
  const std::vector<float> bias = RandomFloats(p.columns, 3);
  // The last column of C is not the GEMM's.
  const int64_t stride = p.columns + 1;
  const std::vector<float> before = RandomFloats(p.rows * stride, 4);
  const MatrixB matrix = variant % 2 == 0 ? MatrixB{b.data(), p.k, p.columns, p.columns, 1}
                                          : MatrixB{b.data(), p.k, p.columns, 1, p.k};
  const int64_t length = p.k / p.segments;
  std::vector<int64_t> segments;
  for (int64_t i = p.segments; i-- > 0;) segments.push_back(i * length);
  const bool adds = variant % 3 != 0;
  const float alpha = variant % 5 == 1 ? 0.5f : 1;
  const float slope = variant % 4 < 2 ? 0 : 0.25f;

  std::vector<float> c = before;
  const PackedWeights weights = PackForBf16(matrix);
  ASSERT_EQ(weights.format.type == WeightType::kRoundedPairs, HasFastBf16());
  ThreeWorkers workers;
  Gemm({p.rows,
        a.data(),
        p.k,
        weights,
        c.data(),
        stride,
        {alpha, adds ? bias.data() : nullptr, adds ? c.data() : nullptr, stride,
         slope == 0 ? Activation::Relu() : Activation::LeakyRelu(slope)},
        nullptr,
        segments},
       workers);

  std::vector<double> row(p.k);
  std::vector<double> rounded_b(b.size());
  std::ranges::transform(b, rounded_b.begin(), Operand);
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t k = 0; k < p.k; ++k) {
      row[k] = Operand(a[r * p.k + segments[k / length] + k % length]);
    }
    for (int64_t n = 0; n < p.columns; ++n) {
      double sum = 0;
      for (int64_t k = 0; k < p.k; ++k) {
        sum += row[k] * rounded_b[k * matrix.k_stride + n * matrix.column_stride];
      }
      sum = alpha * sum + (adds ? bias[n] + before[r * stride + n] : 0);
      ASSERT_NEAR(c[r * stride + n], std::max(sum, slope * sum), 2e-7 * p.k) << r << " " << n;
    }
    ASSERT_EQ(c[r * stride + p.columns], before[r * stride + p.columns]);
  }
}

TEST(Bf16GemmTest, RoundsBothOperandsWhereTheTargetCanAndNeitherElsewhere) {
  OnEveryTarget([] {
    int variant = 0;
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
      for (const int64_t columns : {32, 49, 64, 81, 130}) {
        Check({rows, 131 + variant % 7, columns}, variant);
        ++variant;
      }
    }
    Check({300, 66, 70}, variant++);
    Check({131, 1100, 129}, variant++);
    Check({9, 2049, 17}, variant++);
    Check({150, 147, 64, 7}, variant++);
    Check({10, 3 * 1025, 40, 3}, variant++);
    Check({10, 9 * 256, 40, 9}, variant++);
    for (int i = 0; i < 4; ++i) Check({30, 300, 270, 3, true}, variant++);
    Check({33, 2200, 128, 1, true}, variant++);
  });
}

TEST(Bf16GemmTest, ShortAndNarrowWeightsStayInFloat32) {
  const std::vector<float> b = RandomFloats(1 << 14, 1);
  for (const auto& [k, columns] : {std::pair(64, 256), {1024, 16}}) {
    EXPECT_EQ(PackForBf16({b.data(), k, columns, columns, 1}).format.type, WeightType::kFloat32);
  }
}

TEST(Bf16GemmTest, ARowDependsOnNoOtherRow) {
  constexpr int64_t kRows = 140;
  constexpr int64_t kK = 1201;
  constexpr int64_t kColumns = 300;
  std::vector<float> a = RandomFloats(kRows * kK, 1);
  // The zeros of the first block of rows are skipped, but those of a lone row never are.
  for (float& value : std::span(a).first(kRows * kK / 2)) value = value < 0.9f ? 0 : value;
  a[3 * kK] = NAN;
  a[6 * kK - 1] = std::numeric_limits<float>::infinity();
  const std::vector<float> b = RandomFloats(kK * kColumns, 2);
  const PackedWeights weights = PackForBf16({b.data(), kK, kColumns, kColumns, 1});
  std::vector<float> together(kRows * kColumns);
  ThreeWorkers workers;
  Gemm({kRows, a.data(), kK, weights, together.data(), kColumns}, workers);
  for (int64_t r = 0; r < kRows; ++r) {
    std::vector<float> alone(kColumns);
    Gemm({1, a.data() + r * kK, kK, weights, alone.data(), kColumns});
    for (int64_t n = 0; n < kColumns; ++n) {
      const float got = together[r * kColumns + n];
      ASSERT_TRUE(r == 3   ? std::isnan(got)
                  : r == 5 ? !std::isfinite(got)
                           : got == alone[n])
          << r << " " << n;
    }
  }
}

}  // namespace
}  // namespace onnxd::simd
