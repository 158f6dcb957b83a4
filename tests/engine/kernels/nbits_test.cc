#include "engine/kernels/nbits/nbits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

enum class Zeros : uint8_t { kDefault, kPacked, kFloat };

std::vector<uint8_t> RandomBytes(int64_t count, int seed) {
  std::minstd_rand random(seed + 1);
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() >> 8);
  return bytes;
}

struct Weights {
  Weights(NBitsShape sizes, Zeros zero_form)
      : shape(sizes),
        form(zero_form),
        codes(RandomBytes(shape.columns * shape.blocks() * shape.block_size * shape.bits / 8, 1)),
        scales(RandomFloats(shape.columns * shape.blocks(), 2)),
        packed_zeros(RandomBytes(shape.columns * ZeroBytes(), 3)),
        float_zeros(RandomFloats(shape.columns * shape.blocks(), 4)) {}

  int64_t ZeroBytes() const { return CeilDiv(shape.blocks() * shape.bits, 8); }
  int Code(const uint8_t* from, int64_t i) const {
    return shape.bits == 8 ? from[i] : from[i / 2] >> (i % 2 * 4) & 15;
  }

  float At(int64_t k, int64_t column) const {
    const int64_t block = k / shape.block_size;
    const int64_t index = column * shape.blocks() + block;
    float zero = shape.bits == 8 ? 128 : 8;
    if (form == Zeros::kPacked) zero = Code(&packed_zeros[column * ZeroBytes()], block);
    if (form == Zeros::kFloat) zero = float_zeros[index];
    const int code = Code(codes.data(), index * shape.block_size + k % shape.block_size);
    return (static_cast<float>(code) - zero) * scales[index];
  }

  PackedNBits Pack() const {
    return *PackedNBits::Pack({shape, codes.data(), scales.data(),
                               form == Zeros::kPacked ? packed_zeros.data() : nullptr,
                               form == Zeros::kFloat ? float_zeros.data() : nullptr});
  }

  NBitsShape shape;
  Zeros form;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<uint8_t> packed_zeros;
  std::vector<float> float_zeros;
};

// Calls `check` with the options of each kind of arithmetic, on each target.
void ForEachArithmetic(absl::FunctionRef<void(NBitsArgs)> check) {
  OnEveryTarget([&] {
    check({});
    for (const Int8Method method : UsableInt8Methods()) {
      check({.quantizes_a = true, .method = method});
    }
  });
}

// The residual, if there is one, is overwritten in place.
std::vector<float> Multiply(NBitsArgs args, const PackedNBits& b, const float* a, int64_t rows) {
  std::vector<float> c(rows * b.columns, -7);
  if (args.residual != nullptr) {
    std::copy_n(args.residual, c.size(), c.begin());
    args.residual = c.data();
  }
  args.rows = rows;
  args.a = a;
  args.b = &b;
  args.c = c.data();
  ThreeWorkers workers;
  const Buffer scratch = *Buffer::Allocate(NBitsScratchBytes(b, rows, args.quantizes_a, 3));
  NBitsGemm(args, scratch.data(), workers);
  return c;
}

// What rounding to int8 leaves of A.
std::vector<float> Rounded(std::vector<float> a, const NBitsShape& shape) {
  const int64_t size = std::min<int64_t>(32, shape.block_size);
  for (float* row = a.data(); row != a.data() + a.size(); row += shape.k) {
    for (int64_t first = 0; first < shape.k; first += size) {
      const std::span group(row + first, std::min(size, shape.k - first));
      float peak = 0;
      for (const float x : group) peak = std::max(peak, std::abs(x));
      for (float& x : group) x = peak == 0 ? 0 : std::nearbyint(x * (127 / peak)) * (peak / 127);
    }
  }
  return a;
}

void ExpectRight(const Weights& weights, const std::vector<float>& a) {
  const NBitsShape& shape = weights.shape;
  const int64_t rows = std::ssize(a) / shape.k;
  SCOPED_TRACE(absl::StrFormat("%d x %d x %d, %d bits, blocks of %d, zeros %d", rows, shape.k,
                               shape.columns, shape.bits, shape.block_size, weights.form));
  const std::vector<float> bias = RandomFloats(shape.columns, 6);
  const std::vector<float> residual = RandomFloats(rows * shape.columns, 7);
  const auto reference = [&](const std::vector<float>& x) {
    std::vector<double> c(residual.begin(), residual.end());
    for (int64_t n = 0; n < shape.columns; ++n) {
      for (int64_t k = 0; k < shape.k; ++k) {
        const double weight = weights.At(k, n);
        for (int64_t r = 0; r < rows; ++r) c[r * shape.columns + n] += x[r * shape.k + k] * weight;
      }
    }
    for (size_t i = 0; i < c.size(); ++i) c[i] = std::max(c[i] + bias[i % shape.columns], -20.0);
    return c;
  };
  const std::vector<double> exact = reference(a);
  const std::vector<double> rounded = reference(Rounded(a, shape));
  ForEachArithmetic([&](NBitsArgs args) {
    if (args.quantizes_a && weights.form == Zeros::kFloat) return;
    args.bias = bias.data();
    args.residual = residual.data();
    args.activation = Activation::Clip(-20, Activation::kInfinity);
    const std::vector<float> c = Multiply(args, weights.Pack(), a.data(), rows);
    const std::vector<double>& wanted = args.quantizes_a ? rounded : exact;
    for (size_t i = 0; i < c.size(); ++i) {
      ASSERT_NEAR(c[i], wanted[i], 5e-7 * (shape.k + 16) * (1 << shape.bits)) << i;
    }
  });
}

TEST(NBitsGemm, TakesEveryFormOfWeights) {
  for (const int bits : {4, 8}) {
    for (const int64_t block_size : {16, 32, 64, 256}) {
      for (const Zeros zeros : {Zeros::kDefault, Zeros::kPacked, Zeros::kFloat}) {
        for (const int64_t rows : {1, 14}) {
          const int64_t k = 2 * block_size + 21;
          ExpectRight({{k, 69, block_size, bits}, zeros}, RandomFloats(rows * k, 5));
        }
      }
    }
  }
}

TEST(NBitsGemm, TakesAnySizes) {
  for (const int64_t k : {1, 32, 600}) {
    for (const int64_t columns : {1, 64}) {
      ExpectRight({{k, columns, 32, 4}, Zeros::kDefault}, RandomFloats(3 * k, 5));
    }
  }
  ExpectRight({{40, 70, 32, 4}, Zeros::kPacked}, RandomFloats(int64_t{265} * 40, 5));
}

TEST(NBitsGemm, ExtremeCodesAndValuesDoNotSaturate) {
  for (const int bits : {4, 8}) {
    for (const uint8_t code : {0, 255}) {
      Weights weights({64, 8, 64, bits}, Zeros::kDefault);
      std::ranges::fill(weights.codes, code);
      std::vector<float> a(128, 1);
      std::fill_n(a.begin(), 64, -1);
      ExpectRight(weights, a);
    }
  }
}

TEST(NBitsGemm, ARowDoesNotDependOnTheOthers) {
  constexpr int64_t kRows = 35;
  for (const int bits : {4, 8}) {
    const Weights weights({555, 100, 32, bits}, Zeros::kPacked);
    const std::vector<float> a = RandomFloats(kRows * 555, 5);
    const std::vector<float> terms = RandomFloats(kRows * 100, 6);
    ForEachArithmetic([&](NBitsArgs args) {
      const PackedNBits b = weights.Pack();
      args.bias = args.residual = terms.data();
      args.activation = Activation::Silu();
      const std::vector<float> all = Multiply(args, b, a.data(), kRows);
      for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13}) {
        args.residual = &terms[(kRows - rows) * 100];
        EXPECT_EQ(Multiply(args, b, &a[(kRows - rows) * 555], rows),
                  std::vector(all.end() - rows * 100, all.end()));
      }
    });
  }
}

TEST(NBitsGemm, ValuesThatAreNotFiniteStayInTheirRows) {
  const Weights weights({70, 40, 32, 4}, Zeros::kDefault);
  std::vector<float> a = RandomFloats(int64_t{5} * 70, 5);
  a[3] = std::numeric_limits<float>::quiet_NaN();
  a[70 + 69] = -std::numeric_limits<float>::infinity();
  std::fill_n(&a[140], 70, 0.0f);
  std::fill_n(&a[210], 70, 1e-42f);
  ForEachArithmetic([&](NBitsArgs args) {
    const std::vector<float> c = Multiply(args, weights.Pack(), a.data(), 5);
    for (int64_t n = 0; n < 40; ++n) {
      EXPECT_TRUE(std::isnan(c[n]));
      EXPECT_FALSE(std::isfinite(c[40 + n]));
      EXPECT_EQ(c[80 + n], 0);
      EXPECT_NEAR(c[120 + n], 0, 1e-35);
      EXPECT_TRUE(std::isfinite(c[160 + n]));
    }
  });
}

TEST(PackedNBits, KeepsScalesAsNarrowAsIsExact) {
  // The mantissas of bfloat16, float16 and float32.
  for (const uint32_t mask : {0xFFFF0000, 0xFFFFE000, 0xFFFFFFFF}) {
    Weights weights({512, 128, 32, 4}, Zeros::kDefault);
    for (float& scale : weights.scales) {
      scale = std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & mask);
    }
    ExpectRight(weights, RandomFloats(512, 5));
    OnEveryTarget([&] {
      const int64_t scale_bytes = weights.Pack().memory.size() - std::ssize(weights.codes);
      // Only some targets convert float16 fast enough to store it.
      if (mask == 0xFFFFE000) return;
      EXPECT_EQ(scale_bytes, std::ssize(weights.scales) * (mask == 0xFFFF0000 ? 2 : 4));
    });
  }
}

TEST(PackedNBits, GivesBackEachColumn) {
  for (const int bits : {4, 8}) {
    for (const Zeros zeros : {Zeros::kDefault, Zeros::kPacked}) {
      const Weights weights({75, 37, 32, bits}, zeros);
      OnEveryTarget([&] {
        const PackedNBits b = weights.Pack();
        std::vector<float> column(75);
        for (int64_t n = 0; n < 37; ++n) {
          b.DequantizeColumn(n, column.data());
          for (int64_t k = 0; k < 75; ++k) ASSERT_EQ(column[k], weights.At(k, n));
        }
      });
    }
  }
}

}  // namespace
}  // namespace onnxd::simd
