#include "engine/kernels/gemm/gemm.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/kernels/gemm/float64.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

double Expected(const Activation& f, double x) {
  using enum ActivationKind;
  const double gate = std::clamp(f.alpha * x + f.beta, 0.0, 1.0);
  // clang-format off
  switch (f.kind) {
    case kNone: return x;
    case kRelu: return std::max(x, 0.0);
    case kClip: return std::clamp<double>(x, f.alpha, f.beta);
    case kLeakyRelu: return x < 0 ? f.alpha * x : x;
    case kSigmoid: return 1 / (1 + std::exp(-x));
    case kTanh: return std::tanh(x);
    case kSilu: return x / (1 + std::exp(-f.alpha * x));
    case kHardSigmoid: return gate;
    case kHardSwish: return x * gate;
    case kGelu: return x * std::erfc(-x / std::sqrt(2.0)) / 2;
    case kGeluTanh: return x * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))) / 2;
  }
  // clang-format on
  return NAN;
}

constexpr Activation kActivations[] = {
    {},
    Activation::Relu(),
    Activation::Clip(-0.5f, 1),
    Activation::LeakyRelu(0.1f),
    Activation::Sigmoid(),
    Activation::Tanh(),
    Activation::Silu(1.702f),
    Activation::HardSigmoid(0.2f, 0.5f),
    Activation::HardSwish(),
    Activation::Gelu(),
    Activation::GeluTanh(),
};

TEST(ActivationTest, IsAsAccurateAsFloatAndKeepsNan) {
  std::vector<float> x = {1e-20f, -1e-20f, 100, -100, 1e30f, -1e30f};
  for (int i = -3000; i <= 3000; ++i) x.push_back(static_cast<float>(i) / 211);
  x.push_back(NAN);
  OnEveryTarget([&] {
    for (const Activation& f : kActivations) {
      std::vector<float> y(x.size());
      Activate(f, x.data(), std::ssize(x), y.data());
      EXPECT_TRUE(std::isnan(y.back())) << static_cast<int>(f.kind);
      for (size_t i = 0; i + 1 < x.size(); ++i) {
        const double expected = Expected(f, x[i]);
        ASSERT_NEAR(y[i], expected, 1e-7 + 3e-7 * std::abs(expected))
            << static_cast<int>(f.kind) << " at " << x[i];
      }
    }
  });
}

// `variant` picks the layout of B and the parts of the epilogue.
void CheckGemm(int64_t rows, int64_t k_count, int64_t columns, int variant) {
  const int64_t a_stride = k_count + 1;
  const int64_t c_stride = columns + 2;
  const std::vector<float> a = RandomFloats(rows * a_stride, 1);
  const std::vector<float> b = RandomFloats(2 * k_count * columns, 2);
  const std::vector<float> bias = RandomFloats(columns, 3);
  const std::vector<float> before = RandomFloats(rows * c_stride, 4);
  const MatrixB layouts[] = {{b.data(), k_count, columns, columns, 1},
                             {b.data(), k_count, columns, 1, k_count},
                             {b.data(), k_count, columns, 2 * columns, 2}};
  const MatrixB matrix = layouts[variant % 3];
  const bool adds = variant % 2 == 0;

  ThreeWorkers workers;
  std::vector<float> packed(PackedSize(k_count, columns));
  std::vector<float> c = before;
  const Epilogue epilogue = {.alpha = variant % 5 == 0 ? 0.5f : 1,
                             .bias = adds ? bias.data() : nullptr,
                             .residual = adds ? c.data() : nullptr,
                             .residual_stride = c_stride,
                             .activation = kActivations[variant % std::size(kActivations)]};
  Gemm({rows, a.data(), a_stride, PackB(matrix, packed.data(), workers), c.data(), c_stride,
        epilogue},
       workers);

  for (int64_t i = 0; i < rows * c_stride; ++i) {
    const int64_t n = i % c_stride;
    double expected = before[i];
    if (n < columns) {
      double sum = 0;
      for (int64_t k = 0; k < k_count; ++k) {
        sum += a[i / c_stride * a_stride + k] * b[k * matrix.k_stride + n * matrix.column_stride];
      }
      expected =
          Expected(epilogue.activation, epilogue.alpha * sum + (adds ? bias[n] + before[i] : 0));
    }
    ASSERT_NEAR(c[i], expected, 1e-6 + 1e-7 * k_count)
        << rows << "x" << k_count << "x" << columns << " variant " << variant << " element " << i;
  }
}

TEST(GemmTest, MatchesAScalarLoop) {
  OnEveryTarget([] {
    int variant = 0;
    for (const int64_t rows : {0, 1, 2, 3, 4, 5, 6, 7, 8, 17, 140}) {
      for (const int64_t columns : {0, 1, 8, 13, 16, 24, 32, 149}) {
        for (const int64_t k_count : {0, 1, 7, 36}) CheckGemm(rows, k_count, columns, variant++);
      }
    }
    for (const int deep_variant : {0, 1, 4}) CheckGemm(70, 4500, 19, deep_variant);
    CheckGemm(420, 40, 70, 9);
    // Every way to split rows among tiles of two panels.
    for (int64_t rows = 25; rows <= 32; ++rows) CheckGemm(rows, 39, 229, variant++);
  });
}

TEST(GemmTest, ARowGetsTheSameBitsAloneAsInABatch) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kK = 4500;
  constexpr int64_t kColumns = 139;
  const std::vector<float> a = RandomFloats(kRows * kK, 1);
  const std::vector<float> b = RandomFloats(kK * kColumns, 2);
  const std::vector<float> bias = RandomFloats(kColumns, 3);
  OnEveryTarget([&] {
    PackedWeights weights = *PackedWeights::Pack({b.data(), kK, kColumns, kColumns, 1});
    weights.format.finite = false;  // Rules out pairs, which round differently.
    std::vector<float> c(kRows * kColumns);
    const GemmArgs args = {kRows, a.data(), kK, weights, c.data(), kColumns, {.bias = bias.data()}};
    Gemm(args);
    const std::vector<float> batched = c;
    for (const int64_t rows : {1, 2, 5, 13}) {
      std::fill_n(c.begin(), rows * kColumns, NAN);
      Gemm(args.Rows(0, rows));
      EXPECT_TRUE(c == batched) << rows;
    }
  });
}

void CheckFloat64Gemm(int64_t rows, int64_t k_count, int64_t columns, int layout) {
  // Dividing by 3 gives values that float32 does not hold.
  const auto random = [](int64_t count, int seed) {
    std::vector<double> values;
    for (const float value : RandomFloats(count, seed)) values.push_back(value / 3.0);
    return values;
  };
  const std::vector<double> a_values = random(rows * k_count, 1);
  const std::vector<double> b_values = random(k_count * columns, 2);
  const Float64Matrix a = layout % 2 == 0 ? Float64Matrix{a_values.data(), k_count, 1}
                                          : Float64Matrix{a_values.data(), 1, rows};
  const Float64Matrix b = layout / 2 == 0 ? Float64Matrix{b_values.data(), columns, 1}
                                          : Float64Matrix{b_values.data(), 1, k_count};
  const int64_t c_stride = columns + 1;
  std::vector<double> c(rows * c_stride, 7);
  Float64Gemm({rows, k_count, columns, a, b, c.data(), c_stride});
  for (int64_t i = 0; i < rows * c_stride; ++i) {
    const int64_t n = i % c_stride;
    double expected = n < columns ? 0 : 7;
    for (int64_t k = 0; k < k_count && n < columns; ++k) {
      expected += a.data[i / c_stride * a.row_stride + k * a.column_stride] *
                  b.data[k * b.row_stride + n * b.column_stride];
    }
    ASSERT_NEAR(c[i], expected, 1e-13)
        << rows << "x" << k_count << "x" << columns << " layout " << layout << " element " << i;
  }
}

TEST(Float64GemmTest, MatchesAScalarLoop) {
  OnEveryTarget([] {
    for (const int64_t rows : {0, 1, 2, 3, 4, 5, 6, 17}) {
      for (const int64_t columns : {0, 1, 2, 7, 16, 43}) {
        for (const int64_t k_count : {0, 1, 9, 141}) {
          for (const int layout : {0, 1, 2, 3}) CheckFloat64Gemm(rows, k_count, columns, layout);
        }
      }
    }
  });
}

}  // namespace
}  // namespace onnxd::simd
