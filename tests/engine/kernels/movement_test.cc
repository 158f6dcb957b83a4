// The kernels that copy and convert elements.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "engine/kernels/elementwise/convert.h"
#include "engine/kernels/movement/transpose.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

std::vector<uint8_t> RandomBytes(int64_t count) {
  std::minstd_rand random(1);
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() >> 8);
  return bytes;
}

std::vector<uint8_t> ScalarTranspose(const std::vector<uint8_t>& from, int64_t width, Dims shape,
                                     Dims permutation) {
  const Shape strides = Strides(shape);
  std::vector<uint8_t> to(from.size());
  for (int64_t i = 0; i * width < std::ssize(from); ++i) {
    int64_t source = 0;
    int64_t rest = i;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[permutation[axis]]) {
      source += rest % shape[permutation[axis]] * strides[permutation[axis]];
    }
    std::memcpy(&to[i * width], &from[source * width], width);
  }
  return to;
}

TEST(TransposeTest, EveryPermutationMatchesAScalarLoopOnEveryTarget) {
  const std::vector<Shape> shapes = {{},          {5},         {0, 3},        {2, 70},
                                     {3, 9001},   {4, 67},     {331, 270},    {2, 3, 41},
                                     {33, 1, 65}, {17, 35, 9}, {2, 5, 16, 33}};
  ThreeWorkers parallel;
  for (const DType type :
       {DType::kUint8, DType::kFloat16, DType::kFloat32, DType::kInt64, DType::kComplex128}) {
    for (const Shape& shape : shapes) {
      const std::vector<uint8_t> from = RandomBytes(ElementCount(shape) * ElementSize(type));
      Shape permutation(shape.size());
      std::iota(permutation.begin(), permutation.end(), 0);
      do {
        Shape turned;
        for (const int64_t axis : permutation) turned.push_back(shape[axis]);
        for (const Shape& sizes : {shape, turned}) {
          const auto expected = ScalarTranspose(from, ElementSize(type), sizes, permutation);
          OnEveryTarget([&] {
            std::vector<uint8_t> to(from.size());
            Transpose(type, from.data(), sizes, permutation, to.data(), parallel);

            ASSERT_TRUE(to == expected)
                << DTypeName(type) << ShapeString(sizes) << " by " << ShapeString(permutation);
          });
        }
      } while (std::ranges::next_permutation(permutation).found);
    }
  }
}

TEST(StridedCopyTest, StridesMayRepeatAndReverseStrings) {
  const std::vector<std::string> from = {"a", "b", "c"};
  std::vector<std::string> to(6);
  Serial serial;
  StridedCopy(DType::kString, Shape{3, 2}, Shape{-1, 0}).Run(&from[2], to.data(), serial);
  EXPECT_EQ(to, (std::vector<std::string>{"c", "c", "b", "b", "a", "a"}));
}

// One element at a time never fills a vector, so it takes the scalar path.
TEST(ConvertTest, VectorsMatchSingleElementsOnEveryTarget) {
  constexpr int64_t kCount = 20003;
  using enum DType;
  std::vector<uint8_t> from = RandomBytes(8 * kCount);
  // Ordinary numbers come first, since any bits at all soon leave the vector path.
  const std::vector<float> ordinary = RandomFloats(1000, 0);
  for (int i = 0; i < 1000; ++i) {
    const float value = ordinary[i] * 700;
    std::memcpy(&from[i * sizeof(value)], &value, sizeof(value));
  }
  const auto canonical = [](DType type, const std::vector<uint8_t>& values) {
    std::vector<double> wide(kCount);
    Convert(type, values.data(), kCount, kFloat64, wide.data());
    std::ranges::replace_if(wide, [](double value) { return std::isnan(value); }, 0.1);
    return wide;
  };
  for (const auto& [source, target] : {std::pair(kFloat32, kFloat16),
                                       {kFloat16, kFloat32},
                                       {kBFloat16, kFloat32},
                                       {kFloat32, kUint8},
                                       {kFloat32, kInt32},
                                       {kFloat32, kInt64}}) {
    std::vector<uint8_t> expected(from.size());
    for (int64_t i = 0; i < kCount; ++i) {
      Convert(source, &from[i * ElementSize(source)], 1, target,
              &expected[i * ElementSize(target)]);
    }
    OnEveryTarget([&] {
      std::vector<uint8_t> to(from.size());
      Convert(source, from.data(), kCount, target, to.data());
      EXPECT_TRUE(canonical(target, to) == canonical(target, expected)) << DTypeName(source);
    });
  }
}

}  // namespace
}  // namespace onnxd::simd
