#include "engine/base/memory.h"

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

}  // namespace
}  // namespace onnxd
