#include "engine/runtime/batch_chunks.h"

#include <gtest/gtest.h>

namespace onnxd {
namespace {

constexpr int64_t kMiB = 1 << 20;

TEST(BatchChunksTest, GrowWithTheWorkersButNotBeyondAShareOfTheBudget) {
  constexpr int64_t kSampleBytes = 4 * kMiB;
  constexpr int64_t kBatchSize = 4096;
  for (int workers = 1; workers <= 128; ++workers) {
    const auto samples = [workers](int64_t budget) {
      return SamplesPerChunk(kBatchSize, kBatchSize * kSampleBytes, workers, budget);
    };
    EXPECT_GE(samples(64'000 * kMiB), 3 * workers);
    EXPECT_LE(samples(1024 * kMiB) * kSampleBytes, 128 * kMiB);
    EXPECT_EQ(SamplesPerChunk(8, 8 * kSampleBytes, workers, 100 * kMiB), 8);
    EXPECT_EQ(SamplesPerChunk(8, 0, workers, 100 * kMiB), 8);
    EXPECT_EQ(SamplesPerChunk(2, 100'000 * kMiB, workers, 100 * kMiB), 1);
  }
}

}  // namespace
}  // namespace onnxd
