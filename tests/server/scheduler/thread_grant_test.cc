#include "server/scheduler/thread_grant.h"

#include <gtest/gtest.h>

#include <bit>

namespace onnxd {
namespace {

TEST(ThreadGrantTest, ALoneLongRunGetsTheWholePool) {
  for (int threads = 1; threads <= 128; ++threads) {
    EXPECT_EQ(ThreadsToGrant({.threads = threads, .cost_seconds = 0.1}), threads);
    EXPECT_EQ(ThreadsToGrant({.threads = threads}), threads);
  }
}

TEST(ThreadGrantTest, AShortRunGetsFewThreads) {
  EXPECT_EQ(ThreadsToGrant({.threads = 128, .cost_seconds = 15e-6}), 1);
  EXPECT_EQ(ThreadsToGrant({.threads = 128, .cost_seconds = 100e-6}), 8);
}

TEST(ThreadGrantTest, ARunBesideOneThatTookThePoolGetsHalf) {
  EXPECT_EQ(ThreadsToGrant({.threads = 64, .runs = 1, .granted = 64}), 32);
}

TEST(ThreadGrantTest, ABurstOfRunsLeavesNoThreadIdleInAPoolOf64) {
  for (int burst = 1; burst <= 64; ++burst) {
    int granted = 0;
    for (int runs = 0; runs < burst; ++runs) {
      granted += ThreadsToGrant(
          {.threads = 64, .runs = runs, .granted = granted, .waiting = burst - runs - 1});
    }
    EXPECT_EQ(granted, 64) << burst;
  }
}

TEST(ThreadGrantTest, AnyBurstGetsPowersOfTwoThatFitThePool) {
  for (int threads = 1; threads <= 128; ++threads) {
    for (int burst = 2; burst <= 2 * threads; ++burst) {
      int granted = 0;
      for (int runs = 0; runs < std::min(burst, threads); ++runs) {
        const int grant = ThreadsToGrant(
            {.threads = threads, .runs = runs, .granted = granted, .waiting = burst - runs - 1});
        ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(grant)) || grant == threads);
        granted += grant;
      }
      ASSERT_LE(granted, threads) << burst;
      ASSERT_GT(2 * granted, threads) << burst;
    }
  }
}

}  // namespace
}  // namespace onnxd
