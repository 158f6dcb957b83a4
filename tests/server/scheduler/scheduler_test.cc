#include "server/scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <functional>
#include <future>

namespace onnxd {
namespace {

using Clock = Scheduler::Clock;
constexpr Clock::time_point kNow = Clock::time_point::min();

struct Stub final : Runnable {
  explicit Stub(std::function<void(StepContext&)> step) : step(std::move(step)) {}

  void Step(StepContext& context) override { step(context); }
  void Expire(Clock::time_point /*now*/, const absl::Status& reason) override {
    if (!reason.ok()) ++aborts;
  }

  std::function<void(StepContext&)> step;
  std::atomic<int> aborts = 0;
};

TEST(SchedulerTest, TheEarlierOfTwoTimesHolds) {
  std::promise<Clock::time_point> stepped;
  const auto stub = std::make_shared<Stub>([&](StepContext&) { stepped.set_value(Clock::now()); });
  Scheduler scheduler({.threads = 2}, 2);
  const Clock::time_point soon = Clock::now() + std::chrono::milliseconds(20);
  scheduler.Schedule(stub, soon + std::chrono::hours(1), 0);
  scheduler.Schedule(stub, soon, 0);
  scheduler.Schedule(stub, Clock::time_point::max(), 0);
  EXPECT_GE(stepped.get_future().get(), soon);
}

TEST(SchedulerTest, WhoeverHasHadTheLeastThreadTimeGoesFirst) {
  std::string order;
  std::promise<void> done;
  std::shared_ptr<Stub> heavy;
  const auto light = std::make_shared<Stub>([&](StepContext&) { order += 'l'; });
  Scheduler scheduler({.threads = 1}, 1);
  heavy = std::make_shared<Stub>([&](StepContext&) {
    order += 'h';
    if (order.size() > 1) return done.set_value();
    // The heavy one asks first, and both wait for the only worker.
    scheduler.Schedule(heavy, kNow, 0);
    scheduler.Schedule(light, kNow, 0);
  });
  scheduler.Schedule(heavy, kNow, 0);
  done.get_future().wait();
  EXPECT_EQ(order, "hlh");
}

TEST(SchedulerTest, OnlyThreadsWithACpuAreGranted) {
  std::promise<std::pair<int, int>> seen;
  Scheduler scheduler({.threads = 8}, /*capacity=*/2);
  const auto stub = std::make_shared<Stub>([&](StepContext& context) {
    const int idle = context.idle_workers();
    context.RunWithThreads(1, 0, [&](int threads) { seen.set_value({idle, threads}); });
  });
  scheduler.Schedule(stub, kNow, 1);
  EXPECT_EQ(seen.get_future().get(), std::pair(2, 2));
}

TEST(SchedulerTest, StepsBeyondTheCpusStartSlowlyButGetPastAStuckOne) {
  std::promise<Clock::time_point> second_started;
  const std::shared_future<Clock::time_point> second_start = second_started.get_future();
  std::atomic<int> steps = 0;
  std::shared_ptr<Stub> stub;
  Scheduler scheduler({.threads = 8}, /*capacity=*/1);
  stub = std::make_shared<Stub>([&](StepContext&) {
    if (++steps == 2) return second_started.set_value(Clock::now());
    scheduler.Schedule(stub, kNow, 0);
    second_start.wait();
  });
  const Clock::time_point start = Clock::now();
  scheduler.Schedule(stub, kNow, 0);
  EXPECT_GE(second_start.get() - start, std::chrono::milliseconds(100));
}

TEST(SchedulerTest, AbortExpiresWhatWaitsAndWhatComesLater) {
  Scheduler scheduler({.threads = 1}, 1);
  const auto stub = std::make_shared<Stub>([](StepContext&) { ADD_FAILURE(); });
  scheduler.Schedule(stub, Clock::time_point::max(), 0);
  scheduler.Abort();
  EXPECT_EQ(stub->aborts, 1);
  scheduler.Schedule(stub, kNow, 0);
  EXPECT_EQ(stub->aborts, 2);
  EXPECT_FALSE(scheduler.HasIdleWorker());
}

}  // namespace
}  // namespace onnxd
