#include "engine/kernels/int8/gemm.h"

#include <cmath>

#include "engine/kernels/int8/skip_zeros.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

// Within `spread` of 0 as signed bytes. A negative spread gives only the two extremes.
std::vector<uint8_t> RandomBytes(int64_t count, int spread, int seed) {
  std::vector<uint8_t> bytes;
  for (const float x : RandomFloats(count, seed)) {
    bytes.push_back(spread < 0 ? (x < 0 ? 0x80 : 0x7f) : static_cast<int>(x * spread));
  }
  return bytes;
}

struct TestGemm {
  template <typename T>
  std::vector<T> Run(const Int8Epilogue& epilogue, Int8Spread hint = Int8Spread::kAny,
                     Int8Method method = FastestInt8Method()) const {
    const Int8Matrix matrix = {b.data(), true, k_count, columns, columns, 1};
    const PackedInt8 packed =
        *(depthwise ? PackedInt8::PackDepthwise(matrix) : PackedInt8::Pack(matrix, hint, method));
    ThreeWorkers parallel;
    const Buffer scratch =
        *Buffer::Allocate(Int8GemmScratchBytes({rows, k_count, columns, depthwise}, 3));
    std::vector<T> c(rows * columns);
    const auto locate = [&](int64_t first, int64_t count, const uint8_t** to, int64_t stride) {
      for (int64_t i = 0; i < count * k_count; ++i) {
        to[i % k_count * stride + i / k_count] = &a[(first * k_count + i) * columns];
      }
    };
    Int8Gemm({.rows = rows,
              .a = a.data(),
              .a_stride = k_count,
              .locate = locate,
              .a_quantization = a_quantization,
              .b = &packed,
              .b_zeros = {b_zeros.data(), true},
              .c = c.data(),
              .c_stride = columns,
              .epilogue = epilogue},
             scratch.data(), parallel);
    return c;
  }

  std::vector<int32_t> Sums() const {
    std::vector<int32_t> sums(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t n = i % columns;
      for (int64_t k = 0; k < k_count; ++k) {
        const int64_t at = i / columns * k_count + k;
        sums[i] += ((a[depthwise ? at * columns + n : at] ^ a_quantization.flip()) -
                    a_quantization.unsigned_zero()) *
                   (static_cast<int8_t>(b[k * columns + n]) - static_cast<int8_t>(b_zeros[n]));
      }
    }
    return sums;
  }

  void ExpectExactSums() const {
    const std::vector<int32_t> sums = Sums();
    OnEveryTarget([&] {
      for (const Int8Method method : UsableInt8Methods()) {
        for (const Int8Spread hint : {Int8Spread::kAny, Int8Spread::kMostlySmall}) {
          EXPECT_EQ(Run<int32_t>({}, hint, method), sums);
        }
      }
    });
  }

  int64_t rows;
  int64_t k_count;
  int64_t columns;
  int spread;
  bool depthwise = false;
  std::vector<uint8_t> a = RandomBytes(rows * k_count * (depthwise ? columns : 1), 127, 1);
  std::vector<uint8_t> b = RandomBytes(k_count * columns, spread, 2);
  std::vector<uint8_t> b_zeros = RandomBytes(columns, 3, 3);
  Int8Quantization a_quantization = {0.25f, 3};
};

TEST(Int8GemmTest, SumsAreExactWhateverTheWeights) {
  for (const int spread : {0, 16, 17, 24, 31, 32, 33, 45, 64, 65, 90, 127, -1}) {
    for (TestGemm gemm : {TestGemm{7, 203, 70, spread}, TestGemm{70, 64, 130, spread},
                          TestGemm{1, 1, 1, spread}, TestGemm{5, 9, 70, spread, true}}) {
      // The first row is the one most likely to saturate.
      std::fill_n(gemm.a.begin(), gemm.k_count, 255);
      SCOPED_TRACE(spread);
      gemm.ExpectExactSums();
    }
  }
}

// Equal weights reach each bound of a pair and of a four exactly, and then pass it by one.
TEST(Int8GemmTest, SumsAreExactAtTheBounds) {
  for (int weight = -128; weight < 128; ++weight) {
    TestGemm gemm = {2, 40, 33, 0};
    std::ranges::fill(gemm.a, 255);
    std::ranges::fill(gemm.b, weight);
    SCOPED_TRACE(weight);
    gemm.ExpectExactSums();
  }
}

TEST(Int8GemmTest, WeightsAreWidenedOnlyIfManyQuadsCouldSaturate) {
  TestGemm gemm = {7, 203, 70, 30};
  const auto is_widened = [&] {
    const Int8Matrix b = {gemm.b.data(), true, gemm.k_count, gemm.columns, gemm.columns, 1};
    return PackedInt8::Pack(b, Int8Spread::kAny, Int8Method::kPairs)->widened;
  };
  std::fill_n(gemm.a.begin(), gemm.k_count, 255);
  for (const int64_t large_rows : {40, 160}) {
    std::fill_n(gemm.b.begin(), large_rows * gemm.columns, large_rows == 40 ? 0x7f : 0x80);
    OnEveryTarget([&] { EXPECT_EQ(is_widened(), large_rows == 160); });
    gemm.ExpectExactSums();
  }
}

TEST(Int8GemmTest, WeightsOfAnySpreadTakeAtMostAThirdMore) {
  for (const int spread : {30, 65, 68, 70, 72, 75, 80, 127, -1}) {
    const std::vector<uint8_t> weights = RandomBytes(int64_t{256} * 32, spread, 1);
    const Int8Matrix b = {weights.data(), true, 256, 32, 32, 1};
    OnEveryTarget([&] {
      for (const Int8Spread hint : {Int8Spread::kAny, Int8Spread::kMostlySmall}) {
        EXPECT_LE(PackedInt8::Pack(b, hint, Int8Method::kPairs)->weights.size(), 256 * 32 * 4 / 3);
      }
    });
  }
}

// Sets all but one in eight values of A to its lowest, which is also its zero point.
TestGemm MostlyZeros(TestGemm gemm, bool is_signed) {
  gemm.a_quantization = {0.25f, is_signed ? -128 : 0, is_signed};
  const std::vector<float> draws = RandomFloats(std::ssize(gemm.a), 5);
  for (size_t i = 0; i < gemm.a.size(); ++i) {
    if (draws[i] > -0.75f) gemm.a[i] = gemm.a_quantization.flip();
  }
  std::ranges::fill(gemm.b_zeros, 0);
  return gemm;
}

TEST(Int8GemmTest, SkippingZerosChangesNoSum) {
  for (const bool is_signed : {false, true}) {
    for (const TestGemm& dense :
         {TestGemm{37, 531, 378, 127}, TestGemm{800, 67, 128, -1}, TestGemm{33, 256, 700, 127}}) {
      TestGemm gemm = MostlyZeros(dense, is_signed);
      // A row without zeros, and a row of nothing else.
      std::fill_n(gemm.a.begin(), gemm.k_count, 0xff ^ gemm.a_quantization.flip());
      std::fill_n(gemm.a.end() - gemm.k_count, gemm.k_count, gemm.a_quantization.flip());
      const std::vector<int32_t> sums = gemm.Sums();
      OnEveryTarget([&] { EXPECT_EQ(gemm.Run<int32_t>({}), sums); });
    }
  }
}

TEST(Int8GemmTest, ZerosAreSkippedOnlyIfThereAreEnough) {
  const TestGemm dense = {37, 531, 250, 127};
  const int64_t bytes = SparseInt8Bytes({dense.rows, dense.k_count, dense.columns});
  if (bytes == 0) GTEST_SKIP() << "This CPU never skips zeros.";
  const PackedInt8 b =
      *PackedInt8::Pack({dense.b.data(), true, dense.k_count, dense.columns, dense.columns, 1});
  const Buffer scratch = *Buffer::Allocate(bytes);
  const auto skips = [&](const TestGemm& gemm) {
    return PaysToSkipZeros(
        {.rows = gemm.rows, .a = gemm.a.data(), .a_stride = gemm.k_count, .b = &b}, {}, 1,
        scratch.data<uint8_t>());
  };
  EXPECT_TRUE(skips(MostlyZeros(dense, false)));
  EXPECT_FALSE(skips(dense));
}

TEST(Int8GemmTest, DepthwiseSumsAreExactForEveryCountOfChannels) {
  for (int64_t columns = 1; columns <= 97; ++columns)
    TestGemm{66, 3, columns, 127, true}.ExpectExactSums();
}

TEST(Int8GemmTest, SumsAreExactForEveryHeightOfTile) {
  for (int64_t rows = 1; rows <= 17; ++rows) TestGemm{rows, 21, 40, 127}.ExpectExactSums();
}

// The scales are powers of two, so that every step is exact and ties do occur.
TEST(Int8GemmTest, EpiloguesScaleAddAndRound) {
  const TestGemm gemm = {6, 8, 75, 9};
  const float b_scale = 0.125f;
  const float bias = 3;
  const std::vector<uint8_t> addend = RandomBytes(int64_t{6} * 75, 127, 4);
  std::vector<float> reals;
  std::vector<int8_t> rounded;
  std::vector<uint8_t> added;
  for (const int32_t sum : gemm.Sums()) {
    const int8_t other = addend[reals.size()];
    reals.push_back(sum / 32.0f + bias);
    rounded.push_back(std::clamp(std::rint(reals.back() * 2) - 5, -128.0f, 127.0f));
    const float total = (rounded.back() + 5) * 0.5f + (other - 2) * 0.25f;
    added.push_back(std::min(std::rint(std::max(total, 0.0f)) + 7, 255.0f));
  }
  OnEveryTarget([&] {
    Int8Epilogue epilogue = {.type = DType::kFloat32, .b_scales = {&b_scale}, .bias = {&bias}};
    EXPECT_EQ(gemm.Run<float>(epilogue), reals);
    epilogue.type = DType::kInt8;
    epilogue.output = {0.5f, -5, true};
    EXPECT_EQ(gemm.Run<int8_t>(epilogue), rounded);
    epilogue.type = DType::kUint8;
    epilogue.product = std::exchange(epilogue.output, {1, 7});
    epilogue.addend = addend.data();
    epilogue.addend_quantization = {0.25f, 2, true};
    epilogue.activation = Activation::Relu();
    EXPECT_EQ(gemm.Run<uint8_t>(epilogue), added);
  });
}

// Without zero points in B, most targets requantize the sums while they are in registers. The
// largest scales take the sums beyond int16, and then beyond int32.
TEST(Int8GemmTest, RequantizesEveryShapeOfTileWithAnyScale) {
  for (const float b_scale : {0x1p-7f, 2.0f, 0x1p30f}) {
    for (int64_t rows = 1; rows <= 7; ++rows) {
      for (const int64_t columns : {5, 32, 48, 64, 107}) {
        TestGemm gemm = {rows, 18, columns, 127};
        std::ranges::fill(gemm.b_zeros, 0);
        std::vector<int8_t> wanted;
        for (const int32_t sum : gemm.Sums()) {
          wanted.push_back(std::rint(std::clamp(sum * 0.25f * b_scale, -90.5f, 101.5f)) - 5);
        }
        const Int8Epilogue epilogue = {.type = DType::kInt8,
                                       .b_scales = {&b_scale},
                                       .activation = Activation::Clip(-90.5f, 101.5f),
                                       .output = {1, -5, true}};
        OnEveryTarget([&] {
          for (const Int8Method method : UsableInt8Methods()) {
            EXPECT_EQ(gemm.Run<int8_t>(epilogue, Int8Spread::kAny, method), wanted);
          }
        });
      }
    }
  }
}

TEST(QuantizeTest, MatchesAScalarLoop) {
  const std::vector<float> x = RandomFloats(203, 0);
  const Int8Quantization quantization = {0.006f, -9, true};
  std::vector<uint8_t> bytes;
  std::vector<float> reals;
  for (const float value : x) {
    const int level = std::clamp(std::rint(value / 0.006f) - 9, -128.0f, 127.0f);
    bytes.push_back(level);
    reals.push_back((level + 9) * 0.006f);
  }
  OnEveryTarget([&] {
    std::vector<uint8_t> quantized(x.size());
    std::vector<float> restored(x.size());
    Quantize(x.data(), x.size(), quantization, quantized.data());
    Dequantize(bytes.data(), x.size(), quantization, restored.data());
    EXPECT_EQ(quantized, bytes);
    EXPECT_EQ(restored, reals);
    const ValueRange range = RangeWithZero(x.data(), x.size());
    EXPECT_EQ(range.low, std::ranges::min(x));
    EXPECT_EQ(range.high, std::ranges::max(x));
  });
}

TEST(QuantizeTest, UnpacksBlocksOfFewBits) {
  const std::vector<uint8_t> packed = RandomBytes(32, 127, 0);
  const std::vector<float> scales = {0.5f, 3};
  const std::vector<float> zeros = {2, -1};
  for (const int bits : {2, 4, 8}) {
    std::vector<float> wanted(32);
    for (int i = 0; i < 32; ++i) {
      const int value = packed[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
      wanted[i] = (value - zeros[i / 16]) * scales[i / 16];
    }
    OnEveryTarget([&] {
      std::vector<float> values(32);
      DequantizeBlocks(packed.data(), bits, 2, 16, scales.data(), zeros.data(), values.data());
      EXPECT_EQ(values, wanted);
    });
  }
}

}  // namespace
}  // namespace onnxd::simd
