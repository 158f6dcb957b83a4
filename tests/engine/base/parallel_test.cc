#include "engine/base/parallel.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "tests/engine/pretended_workers.h"

namespace onnxd {
namespace {

TEST(ForRangesTest, CoversEachItemOnceAndUsesOnlyTheWorkersThatItAnnounces) {
  for (int workers = 1; workers <= 128; ++workers) {
    for (const int64_t count : {0, 1, 5, 24, 1000, 5003}) {
      constexpr int64_t kGrain = 3;
      std::vector<int> visits(count);
      PretendedWorkers(workers).ForRanges(
          count, kGrain, [&](int64_t begin, int64_t end, int worker) {
            ASSERT_GE(end - begin, std::min(count, kGrain));
            ASSERT_LT(worker, Parallel::WorkersFor(workers, count, kGrain));
            for (int64_t i = begin; i < end; ++i) ++visits[i];
          });
      ASSERT_EQ(std::ranges::count(visits, 1), count) << workers << " workers";
    }
  }
}

TEST(ForRangesTest, StopsWithinAFewHundredGrainsOfAnInterruption) {
  int64_t done = 0;
  Serial serial([&done] { return done >= 5000; });
  serial.ForRanges(1'000'000, 10, [&](int64_t begin, int64_t end, int) { done += end - begin; });
  EXPECT_THAT(done, testing::AllOf(testing::Ge(5000), testing::Lt(5000 + 300 * 10)));
}

}  // namespace
}  // namespace onnxd
