// How work is divided, for more threads than a test machine has.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/winograd_partition.h"
#include "tests/engine/pretended_workers.h"

namespace onnxd::simd {
namespace {

TEST(ForSharesTest, CoversEachItemOnceAndUsesOnlyTheWorkersThatItAnnounces) {
  for (int workers = 1; workers <= 128; ++workers) {
    PretendedWorkers parallel(workers);
    for (const int64_t count : {0, 1, 5, 24, 1000, 5003}) {
      std::vector<int> visits(count);
      ForShares(parallel, count, 3, [&](int64_t begin, int64_t end, int worker) {
        ASSERT_LT(worker, Parallel::WorkersFor(workers, count, 3));
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      ASSERT_EQ(std::ranges::count(visits, 1), count) << workers << " workers";
    }
  }
}

TEST(RunPartsTest, FewPartsNeedScratchOnlyForThemselves) {
  for (int workers = 1; workers <= 128; ++workers) {
    constexpr int64_t kParts = 5;
    std::vector<std::byte> scratch(PartsScratchBytes(workers, kParts, true, 64));
    ASSERT_EQ(scratch.size(), std::min<int64_t>(workers, kParts) * 64);
    PretendedWorkers parallel(workers);
    RunParts(parallel, kParts, true, scratch.data(), 64, [&](int64_t, std::byte* own, Parallel&) {
      ASSERT_LE(own + 64, scratch.data() + scratch.size());
    });
  }
}

// The 3x3 layers of ResNet-18, at 56, 28, 14 and 7 pixels, for one image and for 32.
TEST(WinogradPartitionTest, KeepsMostWorkersBusyOnEveryLayerOfResNet) {
  for (const WinogradWork& image : std::initializer_list<WinogradWork>{
           {196, 18, 28, 36, 4}, {49, 32, 32, 36, 8}, {16, 64, 64, 36, 16}, {16, 72, 72, 16, 32}}) {
    for (const int64_t batch_size : {1, 32}) {
      WinogradWork work = image;
      work.tiles *= batch_size;
      for (int workers = 1; workers <= 128; ++workers) {
        const auto [blocks, slices, one_per_worker] = PartitionWinograd(work, workers);
        ASSERT_TRUE(blocks >= 1 && blocks <= work.tiles);
        ASSERT_TRUE(slices >= 1 && slices <= work.most_slices);
        const int64_t tasks = one_per_worker ? blocks * slices : work.positions * slices;
        const double busy = static_cast<double>(tasks) / RoundUp(tasks, workers);
        ASSERT_GT(busy, 0.55) << work.tiles << " tiles, " << workers << " workers";
      }
    }
  }
}

}  // namespace
}  // namespace onnxd::simd
