#include "engine/runtime/thread_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "engine/graph/run_context.h"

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
  ThreadPool pool(4);
  const auto run = [&pool] {
    for (int i = 0; i < 5; ++i) pool.Execute({}, RunManyCalls);
  };
  const std::jthread other(run);
  run();
}

TEST(ThreadPoolTest, ALoneRunGetsAHelper) {
  ThreadPool pool(2);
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

TEST(ThreadPoolTest, RunsThatFillTheBudgetOverlapAndGetNoHelper) {
  ThreadPool pool(2);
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

}  // namespace
}  // namespace onnxd
