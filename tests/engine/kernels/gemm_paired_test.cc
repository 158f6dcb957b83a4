// The kernel that pairs its terms. Targets without it run the dense kernel here.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/gemm/paired.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The parameter says whether B is measured beforehand, as a matmul's weights are at load.
using PairedTest = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Measured, PairedTest, testing::Bool());

struct Product {
  float& A(int64_t row, int64_t i) { return a[row * k + i]; }
  float& B(int64_t i, int64_t column) { return b[i * columns + column]; }

  // C starts as `residual`, to which the product is added.
  std::vector<float> Run(absl::FunctionRef<void(const GemmArgs&)> multiply = MultiplyPaired) const {
    PackedWeights weights = *PackedWeights::Pack({b.data(), k, columns, columns, 1});
    // Pack leaves small matrices unmeasured, and all of them on CPUs that gain nothing from pairs.
    std::vector<float> sums(2 * RoundUp(columns, PanelWidth()));
    Serial serial;
    if (!PairedTest::GetParam()) {
      weights.sums = {};
    } else if (k <= kMaxPairedK) {
      weights.sums = SumPanels(weights, k, sums.data(), serial);
    }
    std::vector<int64_t> starts(segments);
    for (int64_t i = 0; i < segments; ++i) starts[i] = i * k / segments;
    std::vector<float> c = residual;
    const Epilogue epilogue = {alpha, bias.data(), c.data(), columns, Activation::LeakyRelu(slope)};
    multiply({rows, a.data(), k, weights, c.data(), columns, epilogue, nullptr, starts});
    return c;
  }

  std::vector<double> Expected() const {
    std::vector<double> c(rows * columns);
    for (int64_t at = 0; at < rows * columns; ++at) {
      double sum = 0;
      for (int64_t i = 0; i < k; ++i) {
        sum += static_cast<double>(a[at / columns * k + i]) * b[i * columns + at % columns];
      }
      sum = alpha * sum + bias[at % columns] + residual[at];
      c[at] = sum < 0 ? slope * sum : sum;
    }
    return c;
  }

  // Within 1e-5 of the largest finite result of the row, and with the same NaN and infinities.
  void Check(absl::FunctionRef<void(const GemmArgs&)> multiply = MultiplyPaired) const {
    const std::vector<double> expected = Expected();
    OnEveryTarget([&] {
      const std::vector<float> c = Run(multiply);
      for (int64_t first = 0; first < rows * columns; first += columns) {
        double largest = 0;
        for (int64_t i = first; i < first + columns; ++i) {
          if (std::isfinite(expected[i])) largest = std::max(largest, std::abs(expected[i]));
        }
        for (int64_t i = first; i < first + columns; ++i) {
          ASSERT_TRUE(std::isnan(expected[i])
                          ? std::isnan(c[i])
                          : c[i] == expected[i] || std::abs(c[i] - expected[i]) <= 1e-5 * largest)
              << rows << "x" << k << "x" << columns << " at " << i << ": " << c[i] << " for "
              << expected[i];
        }
      }
    });
  }

  Product& WithEpilogue() {
    alpha = 0.75f;
    slope = 0.5f;
    bias = RandomFloats(columns, 3);
    residual = RandomFloats(rows * columns, 4);
    return *this;
  }

  int64_t rows = 19;
  int64_t k = 100;
  int64_t columns = 53;
  int64_t segments = 1;
  float alpha = 1;
  float slope = 1;
  std::vector<float> a = RandomFloats(rows * k, 1);
  std::vector<float> b = RandomFloats(k * columns, 2);
  std::vector<float> bias = std::vector<float>(columns);
  std::vector<float> residual = std::vector<float>(rows * columns);
};

TEST_P(PairedTest, MatchesAScalarLoopAtEverySize) {
  for (int64_t rows = 1; rows <= 17; ++rows)
    Product{rows, 31 + rows, 4 * rows}.WithEpilogue().Check();
  for (const int64_t k : {1, 2, 3, 96}) Product{9, k, 33}.WithEpilogue().Check();
  Product{11, 135, 40, 3}.WithEpilogue().Check();
  Product{kMaxPairedRows, kMaxPairedK, 36}.WithEpilogue().Check();
}

TEST_P(PairedTest, TakesWeightsOf16Bits) {
  for (const float steps : {128.0f, 1024.0f}) {
    Product p = {9, kMaxPairedK - 2, 360};
    for (float& weight : p.b) weight = std::round(weight * steps) / steps;
    p.Check();
  }
}

TEST_P(PairedTest, RowsAndColumnsMayHaveAnyScale) {
  for (const float weight_scale : {1e-7f, 1.0f, 1e7f}) {
    Product p;
    for (int64_t row = 0; row < p.rows; ++row) {
      for (int64_t i = 0; i < p.k; ++i) p.A(row, i) *= std::pow(1e3f, row - 9.0f);
    }
    for (int64_t i = 0; i < p.k * p.columns; ++i) {
      p.b[i] *= weight_scale * std::pow(0.7f, i % p.columns);
    }
    p.Check();
  }
}

TEST_P(PairedTest, SmallColumnsKeepTheirOwnPrecision) {
  Product p;
  for (int64_t i = 0; i < p.k; ++i) p.B(i, 5) *= 1e-6f;
  const std::vector<double> expected = p.Expected();
  OnEveryTarget([&] {
    const std::vector<float> c = p.Run();
    for (size_t i = 5; i < c.size(); i += p.columns) EXPECT_NEAR(c[i], expected[i], 1e-10);
  });
}

// Up to a factor of 4 from the typical one, measured columns are paired without being scaled.
TEST_P(PairedTest, ColumnsOfSomewhatDifferentSizesKeepTheirPrecision) {
  for (const float spread : {2.0f, 3.0f, 4.0f, 8.0f}) {
    Product p = {.k = kMaxPairedK, .columns = 64};
    const auto size_of = [&](int64_t at) { return 0.027f * std::pow(spread, at % 64 % 3 - 1.0f); };
    for (int64_t i = 0; i < p.k * p.columns; ++i) p.b[i] *= size_of(i);
    const std::vector<double> expected = p.Expected();
    OnEveryTarget([&] {
      const std::vector<float> c = p.Run();
      // A column's largest results are about 15 times its size.
      for (int64_t i = 0; i < std::ssize(c); ++i) {
        ASSERT_NEAR(c[i], expected[i], 1e-5 * 15 * size_of(i)) << spread << " at " << i;
      }
    });
  }
}

// Here the norms of the rows and columns are far above their inner products.
TEST_P(PairedTest, LargeValuesThatMeetSmallOnesLoseNothing) {
  Product features;
  for (int64_t i = 0; i < features.k; ++i) {
    const float unit = std::pow(10.0f, i % 9 - 4.0f);
    for (int64_t row = 0; row < features.rows; ++row) features.A(row, i) *= unit;
    for (int64_t column = 0; column < features.columns; ++column) features.B(i, column) /= unit;
  }
  features.Check();

  for (const float weight : {1e5f, 1e30f}) {
    Product dead_channel;
    for (int64_t row = 0; row < dead_channel.rows; ++row) dead_channel.A(row, 7) = 0;
    dead_channel.B(7, 40) = weight;
    dead_channel.Check();
  }
}

// A later Cast, Equal or comparison with a threshold relies on these results.
TEST_P(PairedTest, WholeNumbersAndSelectionsAreExact) {
  Product counts;
  for (float& x : counts.a) x = std::round(3000 * x);
  for (float& weight : counts.b) weight = std::round(3 * weight);

  Product lookup;
  for (int64_t i = 0; i < lookup.rows * lookup.k; ++i) lookup.a[i] = i % (lookup.k + 3) == 0;
  for (float& weight : lookup.b) weight = std::round(50000 * weight);

  Product selection;
  for (int64_t i = 0; i < selection.k; ++i) {
    for (int64_t column = 0; column < selection.columns; ++column) {
      selection.B(i, column) = i == 7 * column % selection.k ? 0.5f : 0;
    }
  }
  for (const Product* p : {&counts, &lookup, &selection}) {
    const std::vector<double> expected = p->Expected();
    OnEveryTarget([&] { EXPECT_TRUE(std::ranges::equal(p->Run(), expected)); });
  }
}

// A table may have a timestamp among its features, which half of a pruned layer's units ignore.
TEST_P(PairedTest, AHugeFeatureAddsNoErrorToColumnsThatIgnoreIt) {
  for (const float huge : {1e2f, 1e3f, 1e4f, 1e8f}) {
    Product p;
    for (const int64_t feature : {3, 50, 90}) {
      for (int64_t row = 0; row < p.rows; ++row) p.A(row, feature) = huge;
      for (int64_t column = 0; column < p.columns; column += 2) p.B(feature, column) = 0;
    }
    const std::vector<double> expected = p.Expected();
    OnEveryTarget([&] {
      const std::vector<float> c = p.Run();
      for (int64_t row = 0; row < p.rows; ++row) {
        for (int64_t at = row * p.columns; at < (row + 1) * p.columns; at += 2) {
          ASSERT_NEAR(c[at], expected[at], 2e-4) << huge << " at " << at;
        }
      }
    });
  }
}

// The logarithm of a mel spectrogram needs the quiet bands beside a loud tone.
TEST_P(PairedTest, AFilterBankKeepsItsQuietBands) {
  Product p;
  for (int64_t i = 0; i < p.k; ++i) {
    for (int64_t row = 0; row < p.rows; ++row) {
      p.A(row, i) = std::abs(p.A(row, i)) * (i % 40 == 20 ? 1e4f : 1e-4f);
    }
    for (int64_t band = 0; band < p.columns; ++band) {
      p.B(i, band) = std::max(0.0f, 0.31f - 0.1f * std::abs(i - 1.8f * band));
    }
  }
  const std::vector<double> expected = p.Expected();
  OnEveryTarget([&] {
    const std::vector<float> c = p.Run();
    for (size_t i = 0; i < c.size(); ++i) ASSERT_NEAR(c[i], expected[i], 1e-6 * expected[i]) << i;
  });
}

TEST_P(PairedTest, UnusualRowsAreRightAndChangeNoOtherRow) {
  const Product clean;
  Product p;
  p.A(1, 0) = NAN;
  p.A(3, 40) = kInfinity;
  p.A(5, 99) = -kInfinity;
  p.A(5, 1) = kInfinity;
  p.A(7, 2) = 1e30f;
  std::fill_n(&p.A(9, 0), p.k, 0.0f);
  p.Check();
  OnEveryTarget([&] {
    const std::vector<float> before = clean.Run();
    const std::vector<float> after = p.Run();
    for (int64_t i = 0; i < p.rows * p.columns; ++i) {
      if (i / p.columns % 2 == 1) continue;
      ASSERT_EQ(after[i], before[i]) << i;
    }
  });
  p.B(2, 3) = kInfinity;
  p.Check();
}

TEST_P(PairedTest, ALargeGemmGivesOneResultOnAnyThreads) {
  const auto alone = [](const GemmArgs& args) { Gemm(args); };
  ThreeWorkers workers;
  const auto shared = [&](const GemmArgs& args) { Gemm(args, workers); };
  // The slices of K are those of the sums only with one segment. The last is shorter.
  for (Product p : {Product{270, 600, 140, 2}, Product{70, 601, 300}}) {
    p.WithEpilogue().Check(alone);
    OnEveryTarget([&] { EXPECT_TRUE(p.Run(alone) == p.Run(shared)); });
  }
}

}  // namespace
}  // namespace onnxd::simd
