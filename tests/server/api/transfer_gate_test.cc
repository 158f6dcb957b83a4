#include "server/api/transfer_gate.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"

namespace onnxd {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Transfer = std::unique_ptr<TransferGate::Transfer>;

constexpr int64_t kMiB = 1 << 20;

class TransferGateTest : public testing::Test {
 protected:
  TransferGateTest() { SetMemoryBudget(1024 * kMiB); }

  Transfer Receive(int client, int64_t mib) {
    return *gate_.Receive(absl::StrCat(client), mib * kMiB, [this] { ++notifications_; });
  }
  void TickAfter(TransferGate::Clock::duration time) {
    gate_.Tick(TransferGate::Clock::now() + time);
  }

  TransferGate gate_;
  int notifications_ = 0;
};

TEST_F(TransferGateTest, ARequestThatDoesNotFitWaitsUntilAnotherEnds) {
  Transfer first = Receive(0, 500);
  const Transfer second = Receive(1, 500);
  EXPECT_TRUE(first->has_turn());
  EXPECT_FALSE(second->has_turn());
  first.reset();
  EXPECT_TRUE(second->has_turn());
  EXPECT_EQ(notifications_, 1);
}

TEST_F(TransferGateTest, ALoneRequestNeverWaitsHoweverLarge) {
  EXPECT_TRUE(Receive(0, 5000)->has_turn());
}

TEST_F(TransferGateTest, MemoryThatModelsUseLeavesLessForRequests) {
  const Reservation weights = *Reservation::Make(800 * kMiB);
  const Transfer first = Receive(0, 100);
  EXPECT_FALSE(Receive(1, 100)->has_turn());
}

TEST_F(TransferGateTest, SmallRequestsDoNotWaitBehindHugeOnes) {
  const Transfer first = Receive(0, 700);
  const Transfer second = Receive(1, 700);
  EXPECT_TRUE(Receive(2, 3)->has_turn());
}

TEST_F(TransferGateTest, AConnectionWithNoTurnOvertakesOneWithMany) {
  Transfer first = Receive(0, 300);
  const Transfer second = Receive(0, 300);
  const Transfer third = Receive(0, 300);
  const Transfer other = Receive(1, 300);
  first.reset();
  EXPECT_TRUE(other->has_turn());
  EXPECT_FALSE(third->has_turn());
}

TEST_F(TransferGateTest, OnlyASenderThatMakesProgressKeepsOthersWaiting) {
  const Transfer first = Receive(0, 500);
  const Transfer second = Receive(1, 500);
  first->NoteProgress(kMiB);
  TickAfter(1s);
  EXPECT_FALSE(second->has_turn());
  TickAfter(2s);
  EXPECT_TRUE(second->has_turn());
  EXPECT_FALSE(first->stalled());
}

TEST_F(TransferGateTest, TransfersStallOnlyWhileMemoryIsShort) {
  const Transfer request = Receive(0, 10);
  const Transfer running = Receive(0, 10);
  running->NoteReceived();
  const Transfer reply = *gate_.Send("0", kMiB, [] {});
  TickAfter(1h);
  EXPECT_FALSE(request->stalled() || reply->stalled());
  const Reservation weights = *Reservation::Make(1000 * kMiB);
  TickAfter(1h);
  EXPECT_TRUE(request->stalled() && reply->stalled());
  EXPECT_FALSE(running->stalled());
}

TEST_F(TransferGateTest, AClientThatDoesNotReadHoldsUpOnlyItself) {
  Transfer unread = *gate_.Send("0", 380 * kMiB, [] {});
  EXPECT_THAT(gate_.Send("0", 5 * kMiB, [] {}).status().message(), HasSubstr("--memory-budget"));
  EXPECT_TRUE(gate_.Send("1", 200 * kMiB, [] {}).ok());
  const Transfer own = Receive(0, 100);
  EXPECT_FALSE(own->has_turn());
  EXPECT_TRUE(Receive(1, 100)->has_turn());
  unread.reset();
  EXPECT_TRUE(own->has_turn());
}

TEST_F(TransferGateTest, ModestRepliesPassWhenLargeOnesHaveUsedTheirShare) {
  const Transfer unread = *gate_.Send("0", 640 * kMiB, [] {});
  EXPECT_FALSE(gate_.Send("1", 17 * kMiB, [] {}).ok());
  EXPECT_TRUE(gate_.Send("1", 16 * kMiB, [] {}).ok());
}

TEST_F(TransferGateTest, RequestsQueuedForOneModelKeepOthersOutOnlyWhenMemoryIsShort) {
  std::vector<Transfer> queued;
  for (int client = 0; client < 64; ++client) {
    queued.push_back(Receive(client, 2));
    queued.back()->NoteReceived();
  }
  const Transfer other = Receive(64, 2);
  {
    const Reservation weights = *Reservation::Make(1000 * kMiB);
    TickAfter(100ms);
    EXPECT_FALSE(other->has_turn());
  }
  TickAfter(200ms);
  EXPECT_TRUE(other->has_turn());
}

TEST_F(TransferGateTest, ASlowReaderDelaysAHugeRequestOnlyForAWhile) {
  const Transfer reply = *gate_.Send("0", 100 * kMiB, [] {});
  const Transfer huge = Receive(1, 900);
  TickAfter(1s);
  EXPECT_FALSE(huge->has_turn());
  TickAfter(6s);
  EXPECT_TRUE(huge->has_turn());
}

TEST_F(TransferGateTest, AChunkedBodyGivesBackWhatItDidNotNeed) {
  const Transfer chunked = Receive(0, 576);
  const Transfer next = Receive(1, 576);
  chunked->LowerEstimate(2 * kMiB);
  TickAfter(100ms);
  EXPECT_TRUE(next->has_turn());
}

TEST_F(TransferGateTest, AReplyDoesNotStallWhileItWaitsBehindOthers) {
  const Reservation weights = *Reservation::Make(1000 * kMiB);
  const Transfer earlier = *gate_.Send("0", 200 * kMiB, [] {}, 0);
  const Transfer behind = *gate_.Send("0", kMiB, [] {}, 0);
  const Transfer held_back = *gate_.Send("1", kMiB, [] {}, 0);
  const Transfer alone = *gate_.Send("2", kMiB, [] {}, 0);
  held_back->NoteHeldBack();
  TickAfter(20s);
  EXPECT_FALSE(behind->stalled() || held_back->stalled());
  EXPECT_TRUE(alone->stalled());
}

TEST_F(TransferGateTest, AFullQueueStillTakesAnotherConnectionsFirstRequest) {
  std::vector<Transfer> queue;
  for (int i = 0; i < 1 + 256; ++i) queue.push_back(Receive(0, 500));
  EXPECT_TRUE(absl::IsUnavailable(gate_.Receive("0", 500 * kMiB, [] {}).status()));
  EXPECT_TRUE(gate_.Receive("1", 500 * kMiB, [] {}).ok());
}

}  // namespace
}  // namespace onnxd
