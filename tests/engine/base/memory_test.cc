#include "engine/base/memory.h"

#include <vector>

#include "gtest/gtest.h"

namespace onnxd {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Allocates a Buffer and frees it. Gives where it was.
const void* Visit(int64_t bytes) { return Buffer::Allocate(bytes)->data(); }

TEST(SpareBlocksTest, ServeBuffersOfAtLeastHalfTheirSize) {
  SpareBlocks spares;
  const SpareBlocks::Use use(spares);
  const void* first = Visit(4 * kMiB);
  EXPECT_EQ(Visit(4 * kMiB), first);
  EXPECT_EQ(Visit(2 * kMiB), first);
  EXPECT_EQ(MemoryInUse(), 4 * kMiB);
  EXPECT_NE(Visit(kMiB), first);
  EXPECT_NE(Visit(5 * kMiB), first);
  const Buffer held = *Buffer::Allocate(4 * kMiB);
  EXPECT_NE(Visit(4 * kMiB), held.data());
}

TEST(SpareBlocksTest, AreBoundedAndEndWithTheirOwner) {
  {
    SpareBlocks spares;
    const SpareBlocks::Use use(spares);
    for (int64_t size = kMiB; size <= 70 * kMiB; size += kMiB) {
      Visit(size);
      EXPECT_LE(MemoryInUse(), 64 * kMiB);
    }
  }
  EXPECT_EQ(MemoryInUse(), 0);
}

TEST(SpareBlocksTest, AreGivenUpBeforeARefusal) {
  const int64_t budget = MemoryBudget();
  SetMemoryBudget(10 * kMiB);
  SpareBlocks spares;
  const SpareBlocks::Use use(spares);
  Visit(4 * kMiB);
  EXPECT_TRUE(Reservation::Make(10 * kMiB).ok());
  EXPECT_EQ(MemoryInUse(), 0);
  SetMemoryBudget(budget);
}

TEST(SpareBlocksTest, ABufferMayOutliveThem) {
  Buffer output;
  {
    SpareBlocks spares;
    const SpareBlocks::Use use(spares);
    Visit(kMiB);
    output = *Buffer::Allocate(kMiB);
  }
  EXPECT_EQ(MemoryInUse(), kMiB);
  output = Buffer();
  EXPECT_EQ(MemoryInUse(), 0);
}

// Holds 1 MiB blocks, and frees as few as it is asked for.
struct Cache {
  Cache(Reclaimable::Cost cost, int count)
      : reclaimable(
            cost, [this] { return std::ssize(blocks) * kMiB; },
            [this](int64_t bytes) {
              for (; bytes > 0 && !blocks.empty(); bytes -= kMiB) blocks.pop_back();
            }) {
    for (int i = 0; i < count; ++i) blocks.push_back(*Reservation::Make(kMiB));
  }

  std::vector<Reservation> blocks;
  Reclaimable reclaimable;
};

class ShortfallTest : public testing::Test {
 protected:
  void SetUp() override { SetMemoryBudget(10 * kMiB); }
  void TearDown() override { SetMemoryBudget(budget_); }

  const int64_t budget_ = MemoryBudget();
  const Reservation pinned_ = *Reservation::Make(kMiB);
  Cache costly_{Reclaimable::Cost::kHigh, 3};
  Cache first_{Reclaimable::Cost::kLow, 3};
  Cache second_{Reclaimable::Cost::kLow, 3};
};

TEST_F(ShortfallTest, FreesOnlyWhatIsNeededAndTheCheapestFirst) {
  const absl::StatusOr<Reservation> some = Reservation::Make(4 * kMiB);
  EXPECT_TRUE(some.ok());
  EXPECT_EQ(first_.blocks.size() + second_.blocks.size(), 2);
  EXPECT_EQ(costly_.blocks.size(), 3);
  EXPECT_TRUE(Reservation::Make(3 * kMiB).ok());
  EXPECT_EQ(costly_.blocks.size(), 2);
}

TEST_F(ShortfallTest, FreesNothingForAReservationThatCannotFit) {
  EXPECT_FALSE(Reservation::Make(10 * kMiB).ok());
  EXPECT_EQ(MemoryInUse(), 10 * kMiB);
}

TEST_F(ShortfallTest, FreesMemoryOfUnknownSizeToo) {
  costly_.blocks.clear();
  Reservation held = *Reservation::Make(3 * kMiB);
  const Reclaimable reclaimable([](void* owner) { *static_cast<Reservation*>(owner) = {}; }, &held);
  EXPECT_TRUE(Reservation::Make(9 * kMiB).ok());
}

}  // namespace
}  // namespace onnxd
