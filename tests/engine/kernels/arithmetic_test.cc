// The elementwise and reduction kernels, on every target, against scalar loops.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "engine/kernels/elementwise/elementwise.h"
#include "engine/kernels/ml/matrix_vector.h"
#include "engine/kernels/reduction/reduce.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

// Around every vector width, and past the unrolled loops.
constexpr int64_t kSizes[] = {1, 3, 4, 8, 15, 16, 17, 70, 203};

void ExpectClose(double actual, double expected, double tolerance = 3e-6) {
  if (std::isnan(expected)) {
    EXPECT_TRUE(std::isnan(actual)) << actual;
  } else if (actual != expected) {
    EXPECT_NEAR(actual, expected, tolerance * std::max(1.0, std::abs(expected)));
  }
}

std::vector<double> ExpectedSoftmax(std::vector<double> scores) {
  double sum = 0;
  for (double& score : scores) sum += score = std::exp(score);
  for (double& score : scores) score /= sum;
  return scores;
}

TEST(ElementwiseTest, PairsAreCombinedComparedAndChosen) {
  OnEveryTarget([] {
    for (const int64_t size : kSizes) {
      for (const int64_t step : {0, 1}) {
        const std::vector<float> a = RandomFloats(2 * size, 1);
        std::vector<float> b = RandomFloats(size, 2);
        b[0] = a[0];
        std::vector<float> out(2 * size);
        std::vector<uint8_t> truths(2 * size);
        const ElementBlock::Operand left = {a.data(), size, 1};
        const ElementBlock::Operand right = {b.data(), 0, step};
        for (int kind = 0; kind <= static_cast<int>(BinaryKind::kPRelu); ++kind) {
          Binary(static_cast<BinaryKind>(kind), {{left, right}, out.data(), 2, size});
          for (int64_t i = 0; i < 2 * size; ++i) {
            const double x = a[i];
            const double y = b[i % size * step];
            const double results[] = {
                x + y, x - y, x * y, x / y, std::min(x, y), std::max(x, y), x < 0 ? x * y : x};
            ExpectClose(out[i], results[kind]);
          }
        }
        for (int kind = 0; kind <= static_cast<int>(Comparison::kGreaterOrEqual); ++kind) {
          Compare(static_cast<Comparison>(kind), {{left, right}, truths.data(), 2, size});
          Select({{{{truths.data(), size, 1}, left, right}}, out.data(), 2, size});
          for (int64_t i = 0; i < 2 * size; ++i) {
            const float x = a[i];
            const float y = b[i % size * step];
            const bool results[] = {x == y, (x < y), x <= y, (x > y), x >= y};
            EXPECT_EQ(truths[i], results[kind]);
            EXPECT_EQ(out[i], results[kind] ? x : y);
          }
        }
      }
    }
  });
}

TEST(ElementwiseTest, FunctionsMatchTheirDefinitions) {
  std::vector<float> in = RandomFloats(203, 3);
  for (float& x : in) x *= 12;
  in.insert(in.end(), {0, 0.5f, 2.5f, -1e-4f, 1e-40f, 80, NAN});
  OnEveryTarget([&in] {
    std::vector<float> out(in.size());
    for (int kind = 0; kind <= static_cast<int>(UnaryKind::kSelu); ++kind) {
      SCOPED_TRACE(kind);
      Unary({static_cast<UnaryKind>(kind), 1.5f, 2}, in.data(), std::ssize(in), out.data());
      for (size_t i = 0; i < in.size(); ++i) {
        const double x = in[i];
        const double softplus = std::log1p(std::exp(x));
        const double results[] = {std::abs(x),
                                  -x,
                                  std::floor(x),
                                  std::ceil(x),
                                  std::nearbyint(x),
                                  std::sqrt(x),
                                  1 / in[i],
                                  x * x,
                                  x * x * x,
                                  std::exp(x),
                                  std::log(x),
                                  std::erf(x),
                                  x / (1 + std::abs(x)),
                                  softplus,
                                  x * std::tanh(softplus),
                                  std::sin(x),
                                  std::cos(x),
                                  2 * (x > 0 ? x : 1.5 * std::expm1(x))};
        ExpectClose(out[i], results[kind]);
      }
    }
  });
}

// Both take a square matrix by rows, and its transpose by columns.
struct Square {
  explicit Square(int64_t size) : rows(RandomFloats(size * size, 4)), columns(rows.size()) {
    for (int64_t i = 0; i < size * size; ++i) columns[i % size * size + i / size] = rows[i];
  }

  std::vector<float> rows;
  std::vector<float> columns;
};

TEST(ReduceTest, RowsAndColumnsAreReduced) {
  OnEveryTarget([] {
    for (const int64_t size : kSizes) {
      const Square x(size);
      std::vector<float> by_rows(size);
      std::vector<float> by_columns(size);
      for (int kind = 0; kind <= static_cast<int>(ReduceKind::kMax); ++kind) {
        ReduceRows(static_cast<ReduceKind>(kind), x.rows.data(), size, size, by_rows.data());
        ReduceColumns(static_cast<ReduceKind>(kind), x.columns.data(), size, size, size,
                      by_columns.data());
        for (int64_t row = 0; row < size; ++row) {
          std::array<double, 5> totals = {0, 0, 0, INFINITY, -INFINITY};
          for (const double v : std::span(x.rows).subspan(row * size, size)) {
            totals = {totals[0] + v, totals[1] + v * v, totals[2] + std::abs(v),
                      std::min(totals[3], v), std::max(totals[4], v)};
          }
          ExpectClose(by_rows[row], totals[kind], 1e-5);
          ExpectClose(by_columns[row], totals[kind], 1e-5);
        }
      }
    }
  });
}

TEST(ReduceTest, SoftmaxWorksInPlace) {
  OnEveryTarget([] {
    for (const int64_t size : kSizes) {
      for (const bool logarithm : {false, true}) {
        const Square x(size);
        Square y = x;
        SoftmaxRows(y.rows.data(), size, size, logarithm, y.rows.data());
        SoftmaxColumns(y.columns.data(), size, size, size, logarithm, y.columns.data());
        const std::vector<double> last = ExpectedSoftmax({x.rows.end() - size, x.rows.end()});
        for (int64_t i = 0; i < size; ++i) {
          const double expected = logarithm ? std::log(last[i]) : last[i];
          ExpectClose(y.rows[(size - 1) * size + i], expected);
          ExpectClose(y.columns[i * size + size - 1], expected);
        }
      }
    }
  });
}

TEST(ReduceTest, AVectorMeetsEachRowOfAMatrix) {
  OnEveryTarget([] {
    constexpr int64_t kRows = 7;
    for (const int64_t width : kSizes) {
      const std::vector<float> x = RandomFloats(width, 1);
      const std::vector<float> matrix = RandomFloats(kRows * width, 2);
      std::array<float, kRows> dots{};
      std::array<float, kRows> distances{};
      DotWithRows(x.data(), matrix.data(), kRows, width, dots.data());
      SquaredDistanceToRows(x.data(), matrix.data(), kRows, width, distances.data());
      for (int64_t row = 0; row < kRows; ++row) {
        double dot = 0;
        double distance = 0;
        for (int64_t i = 0; i < width; ++i) {
          const double y = matrix[row * width + i];
          dot += x[i] * y;
          distance += (x[i] - y) * (x[i] - y);
        }
        ExpectClose(dots[row], dot);
        ExpectClose(distances[row], distance);
      }
    }
  });
}

TEST(ReduceTest, MomentsAndRescaling) {
  OnEveryTarget([] {
    for (const int64_t size : kSizes) {
      const std::vector<float> x = RandomFloats(size, 5);
      const std::vector<float> terms = RandomFloats(size + 1, 6);
      std::vector<float> out(size);
      Rescale(x.data(), size, {0.5f, 2, 3, terms.data(), terms.data() + 1}, out.data());
      double mean = 0;
      double squares = 0;
      for (int64_t i = 0; i < size; ++i) {
        ExpectClose(out[i], ((x[i] - 0.5) * 2 + 3) * terms[i] + terms[i + 1]);
        mean += x[i] / static_cast<double>(size);
        squares += x[i] * x[i] / static_cast<double>(size);
      }
      ExpectClose(MomentsOf(x.data(), size, true).mean, mean);
      ExpectClose(MomentsOf(x.data(), size, true).variance, squares - mean * mean);
      ExpectClose(MomentsOf(x.data(), size, false).variance, squares);
    }
  });
}

}  // namespace
}  // namespace onnxd::simd
