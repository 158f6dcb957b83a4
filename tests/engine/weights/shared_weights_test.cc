#include "engine/weights/shared_weights.h"

#include <algorithm>
#include <latch>
#include <thread>
#include <vector>

#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/int8/gemm.h"
#include "engine/weights/packing_scope.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd {
namespace {

constexpr int64_t kBytes = 1 << 20;

// Zeros, but for a 1 at `marked`.
Buffer Marked(int64_t marked) {
  const Buffer buffer = *Buffer::Allocate(kBytes);
  std::fill_n(buffer.data<uint8_t>(), kBytes, 0);
  buffer.data<uint8_t>()[marked] = 1;
  return buffer;
}

class SharedWeightsTest : public testing::Test {
 protected:
  simd::ThreeWorkers threads_;
  PackingScope scope_{threads_};
  const int64_t in_use_before_ = MemoryInUse();
};

TEST_F(SharedWeightsTest, EqualBytesCountOnceAndEndWithTheirLastUser) {
  SharedWeights first = ShareWeights(Marked(0));
  SharedWeights second = ShareWeights(Marked(0));
  EXPECT_EQ(first.data(), second.data());
  first = {};
  EXPECT_EQ(MemoryInUse() - in_use_before_, kBytes);
  second = {};
  EXPECT_EQ(MemoryInUse(), in_use_before_);
}

TEST_F(SharedWeightsTest, OneByteAnywhereKeepsWeightsApart) {
  std::vector<SharedWeights> held;
  for (int64_t marked = 1000; marked < 1040; ++marked) {
    held.push_back(ShareWeights(Marked(marked)));
    EXPECT_EQ(held.back().data<uint8_t>()[marked], 1);
  }
  EXPECT_EQ(ShareWeights(Marked(1005)).data(), held[5].data());
}

TEST_F(SharedWeightsTest, AConstantKeepsItsOwnTypeAndShape) {
  const Tensor floats = ShareWeights(*Tensor::Zeros(DType::kFloat32, Shape{64, 64}));
  const Tensor ints = ShareWeights(*Tensor::Zeros(DType::kInt64, Shape{2048}));
  EXPECT_EQ(ints.data(), floats.data());
  EXPECT_EQ(ints.TypeString(), "int64[2048]");
}

TEST_F(SharedWeightsTest, LoadsOnManyThreadsEndWithOneCopy) {
  constexpr int kThreads = 8;
  std::vector<SharedWeights> results(kThreads);
  {
    std::latch start(kThreads);
    std::vector<std::jthread> loads;
    loads.reserve(kThreads);
    for (SharedWeights& result : results) {
      loads.emplace_back([&] {
        Serial serial;
        const PackingScope scope(serial);
        start.arrive_and_wait();
        for (int round = 0; round < 20; ++round) ShareWeights(Marked(1000 + round % 2));
        result = ShareWeights(Marked(1000));
      });
    }
  }
  for (const SharedWeights& result : results) EXPECT_EQ(result.data(), results[0].data());
}

TEST_F(SharedWeightsTest, ATrackedConstantIsPackedOnceForEachLayout) {
  int calls = 0;
  const auto pack = [&](const void* source, int64_t layout) {
    return *PackingScope::PackOnce<int>(source, {layout}, [&] { return ++calls; });
  };
  const Buffer memory = Marked(0);
  const auto constant = [&] {
    return Tensor::Borrow(DType::kUint8, Shape{kBytes}, memory.data(), memory.owner());
  };
  Tensor weights = constant();
  EXPECT_FALSE(scope_.Track(weights));
  EXPECT_EQ(pack(memory.data(), 0), 1);
  EXPECT_EQ(pack(memory.data(), 0), 1);
  EXPECT_EQ(pack(memory.data(), 1), 2);
  EXPECT_EQ(pack(memory.data() + 64, 0), 3);
  EXPECT_EQ(pack(memory.data() + 64, 0), 3);

  // The address now stands for other weights.
  weights = constant();
  EXPECT_EQ(pack(memory.data(), 0), 4);
  EXPECT_FALSE(scope_.Track(weights));
  EXPECT_EQ(pack(memory.data(), 0), 5);
}

TEST_F(SharedWeightsTest, AMatrixAndItsTransposedFormPackToOneCopy) {
  constexpr int64_t kK = 101;
  constexpr int64_t kColumns = 37;
  const std::vector<float> plain = simd::RandomFloats(kK * kColumns, 0);
  std::vector<float> transposed(plain.size());
  for (int64_t i = 0; i < kK * kColumns; ++i) {
    transposed[i % kColumns * kK + i / kColumns] = plain[i];
  }
  simd::OnEveryTarget([&] {
    const auto first = *simd::PackedWeights::Pack({plain.data(), kK, kColumns, kColumns, 1});
    const auto second = *simd::PackedWeights::Pack({transposed.data(), kK, kColumns, 1, kK});
    EXPECT_EQ(first.data, second.data);
  });
}

TEST_F(SharedWeightsTest, Int8WeightsPackTheSameOnAnyThreads) {
  constexpr int64_t kK = 700;
  constexpr int64_t kColumns = 330;
  std::vector<uint8_t> weights;
  for (const float x : simd::RandomFloats(kK * kColumns, 0)) {
    weights.push_back(static_cast<int>(x * 70));
  }
  const simd::Int8Matrix b = {weights.data(), true, kK, kColumns, kColumns, 1};
  for (const auto spread : {simd::Int8Spread::kAny, simd::Int8Spread::kMostlySmall}) {
    const auto on_three = *simd::PackedInt8::Pack(b, spread, simd::Int8Method::kPairs);
    Serial serial;
    const PackingScope scope(serial);
    const auto on_one = *simd::PackedInt8::Pack(b, spread, simd::Int8Method::kPairs);
    EXPECT_EQ(on_one.weights.data(), on_three.weights.data());
    EXPECT_EQ(on_one.quad_rows.data(), on_three.quad_rows.data());
    EXPECT_EQ(on_one.column_sums, on_three.column_sums);
    EXPECT_EQ(on_one.panels.back().first, on_three.panels.back().first);
  }
}

}  // namespace
}  // namespace onnxd
