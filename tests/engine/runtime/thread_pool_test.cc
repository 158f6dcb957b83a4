#include "engine/runtime/thread_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "engine/graph/run_context.h"
#include "engine/runtime/thread_grant.h"

namespace onnxd {
namespace {

// Calls For with many task counts, and checks that each task ran once, on a worker of its own.
void RunManyCalls(Parallel& parallel) {
  std::vector<std::atomic<bool>> busy(parallel.workers());
  for (int call = 0; call < 2000; ++call) {
    std::vector<int> runs(call % 9);
    parallel.For(std::ssize(runs), [&](int64_t task, int worker) {
      EXPECT_FALSE(busy.at(worker).exchange(true));
      ++runs[task];
      busy[worker] = false;
    });
    ASSERT_THAT(runs, testing::Each(1));
  }
}

TEST(ThreadPoolTest, EachTaskRunsOnceWhileRunsComeAndGo) {
  ThreadPool pool(4, 4);
  const auto run = [&pool] {
    for (int i = 0; i < 5; ++i) pool.Execute({}, RunManyCalls);
  };
  const std::jthread other(run);
  run();
}

TEST(ThreadPoolTest, ALoneRunGetsAWorker) {
  ThreadPool pool(2, 2);
  std::latch both_running(2);
  std::atomic<int> workers = 0;
  pool.Execute({}, [&](Parallel& parallel) {
    parallel.For(2, [&](int64_t /*task*/, int worker) {
      workers |= 1 << worker;
      both_running.arrive_and_wait();
    });
  });
  EXPECT_EQ(workers, 0b11);
}

TEST(ThreadPoolTest, RunsThatFillTheBudgetOverlapAndGetNoWorker) {
  ThreadPool pool(2, 2);
  std::latch started(2);
  std::latch finished(2);
  const auto run = [&] {
    pool.Execute({}, [&](Parallel& parallel) {
      started.arrive_and_wait();
      const std::thread::id caller = std::this_thread::get_id();
      parallel.For(100, [&](int64_t, int) { EXPECT_EQ(std::this_thread::get_id(), caller); });
      finished.arrive_and_wait();
    });
  };
  const std::jthread other(run);
  run();
}

int GrantOf(ThreadPool& pool, int threads) {
  int grant = 0;
  pool.Execute({}, threads, [&](Parallel& parallel) { grant = parallel.workers(); });
  return grant;
}

TEST(ThreadPoolTest, WorkersIsTheGrant) {
  ThreadPool pool(48, 48);
  EXPECT_EQ(GrantOf(pool, 1), 1);
  EXPECT_EQ(GrantOf(pool, 7), 4);
  EXPECT_EQ(GrantOf(pool, 1000), 48);
  EXPECT_EQ(GrantOf(pool, 0), 48);
  pool.Execute({}, [&](Parallel&) { EXPECT_EQ(GrantOf(pool, 0), 32); });
}

TEST(ThreadPoolTest, NoRunIsGrantedMoreThreadsThanThereAreCpus) {
  ThreadPool pool(64, 2);
  EXPECT_EQ(pool.threads(), 64);
  EXPECT_EQ(GrantOf(pool, 0), 2);
  EXPECT_EQ(GrantOf(pool, 64), 2);
}

TEST(ThreadPoolTest, TheNextRunGetsTheWorkersOfTheLastAtOnce) {
  ThreadPool pool(2, 2);
  for (int run = 0; run < 20; ++run) {
    std::latch both_running(2);
    pool.Execute({}, [&](Parallel& parallel) {
      parallel.For(2, [&](int64_t, int) { both_running.arrive_and_wait(); });
    });
    EXPECT_TRUE(both_running.try_wait());
  }
}

TEST(ThreadPoolTest, ATasksExceptionReachesTheCallerAndTheRunGoesOn) {
  ThreadPool pool(2, 2);
  pool.Execute({}, [](Parallel& parallel) {
    EXPECT_THROW(parallel.For(50, [](int64_t, int) { throw std::bad_alloc(); }), std::bad_alloc);
    RunManyCalls(parallel);
  });
}

TEST(ThreadGrantTest, EvenSharesLeaveNoThreadIdleAndFavourNoRun) {
  for (int capacity = 1; capacity <= 128; ++capacity) {
    for (int runs = 1; runs <= 2 * capacity; ++runs) {
      const int grant = ThreadGrant(0, runs, capacity);
      ASSERT_TRUE(grant == capacity || std::has_single_bit(static_cast<unsigned>(grant)));
      const int limit = ThreadLimit(grant, grant * runs, capacity);
      ASSERT_LE(limit, grant);
      ASSERT_GE(limit * runs, capacity);
      ASSERT_LT((limit - 1) * runs, capacity);
    }
  }
}

TEST(ThreadGrantTest, AGrantIsAtMostWhatWasAskedForAndMoreThanHalf) {
  for (int capacity = 1; capacity <= 128; ++capacity) {
    for (int wanted = 1; wanted <= capacity; ++wanted) {
      const int grant = ThreadGrant(wanted, 5, capacity);
      ASSERT_LE(grant, wanted);
      ASSERT_GT(2 * grant, wanted);
      ASSERT_EQ(ThreadLimit(grant, capacity, capacity), grant);
    }
  }
}

}  // namespace
}  // namespace onnxd
