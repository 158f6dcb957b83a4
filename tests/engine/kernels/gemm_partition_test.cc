#include <algorithm>
#include <array>
#include <vector>

#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/gemm/partition.h"
#include "engine/kernels/int8/partition.h"
#include "engine/kernels/int8/tile.h"
#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

// Rows, K and columns of layers from real models, and some awkward ones.
constexpr std::array<int64_t, 3> kSizes[] = {
    {1, 768, 50257},  {1, 4096, 4096}, {2, 2048, 1000},  {16, 384, 384},    {16, 1536, 384},
    {49, 4608, 512},  {64, 9000, 256}, {128, 384, 384},  {128, 384, 1536},  {197, 768, 3072},
    {196, 1024, 256}, {3136, 64, 256}, {12544, 147, 64}, {1000, 999, 1001}, {9, 100000, 70},
    {5000, 300, 1},   {3, 3, 3}};

// Checks that blocks cover C exactly once, in whole tiles.
class Coverage {
 public:
  Coverage(GemmAxis rows, GemmAxis columns)
      : rows_(rows), columns_(columns), counts_(rows.units() * columns.units()) {}

  // Returns the block's tiles.
  int64_t Add(const GemmBlockRange& block) {
    const auto [first_row, end_row] = Tiles(rows_, block.first_row, block.rows);
    const auto [first, end] = Tiles(columns_, block.first_column, block.columns);
    for (int64_t row = first_row; row < end_row; ++row) {
      for (int64_t column = first; column < end; ++column) {
        ++counts_.at(row * columns_.units() + column);
      }
    }
    return (end_row - first_row) * (end - first);
  }

  int64_t tiles() const { return std::ssize(counts_); }
  bool IsExact() const { return std::ranges::count(counts_, 1) == tiles(); }

 private:
  static std::pair<int64_t, int64_t> Tiles(GemmAxis axis, int64_t first, int64_t count) {
    const int64_t end = first + count;
    EXPECT_TRUE(count > 0 && first % axis.unit == 0 &&
                (end == axis.size || (end < axis.size && end % axis.unit == 0)));
    return {first / axis.unit, CeilDiv(end, axis.unit)};
  }

  GemmAxis rows_;
  GemmAxis columns_;
  std::vector<int> counts_;
};

// No thread has more than twice an even share, in whole tiles.
void ExpectBalanced(const std::vector<int64_t>& loads, int64_t tiles) {
  EXPECT_LE(std::ranges::max(loads), 2 * CeilDiv(tiles, std::ssize(loads)));
}

TEST(GemmPartitionTest, CoversTheOutputAndKeepsEveryThreadBusy) {
  for (const auto& [tile_rows, width] : {std::pair(6, 16), std::pair(8, 32)}) {
    for (const auto& [rows, k, columns] : kSizes) {
      for (int workers = 1; workers <= 128; ++workers) {
        SCOPED_TRACE(testing::Message() << rows << "x" << k << "x" << columns << " on " << workers);
        const GemmPartition partition({rows, k, columns, tile_rows, width, 1 << 18}, workers);
        Coverage coverage(partition.by_rows ? partition.main : partition.other,
                          partition.by_rows ? partition.other : partition.main);
        // The shares that ForShares starts with.
        const int64_t threads = std::min<int64_t>(workers, partition.items() / partition.grain);
        ASSERT_GE(threads, 1);
        std::vector<int64_t> loads(threads);
        for (int64_t thread = 0; thread < threads; ++thread) {
          const int64_t end = partition.items() * (thread + 1) / threads;
          for (int64_t item = partition.items() * thread / threads; item < end;) {
            const int64_t stop = std::min(end, partition.BandEnd(item));
            loads[thread] += coverage.Add(partition.Block(std::exchange(item, stop), stop));
          }
        }
        ASSERT_TRUE(coverage.IsExact());
        ExpectBalanced(loads, coverage.tiles());
        const int64_t tasks = rows * k * columns >> 17;
        EXPECT_GE(2 * threads, std::min<int64_t>({workers, tasks, coverage.tiles()}));
        EXPECT_TRUE(workers > 2 || partition.bands == 1);
      }
    }
  }
}

TEST(Int8PartitionTest, CoversTheOutputAndKeepsEveryThreadBusy) {
  for (const int64_t max_block_rows : {4, 28, 64}) {
    for (const auto& [rows, k, columns] : kSizes) {
      for (int workers = 1; workers <= 128; ++workers) {
        SCOPED_TRACE(testing::Message() << rows << "x" << k << "x" << columns << " on " << workers);
        const Int8Partition partition({rows, k, columns}, max_block_rows, workers);
        Coverage coverage({rows, kInt8TileRows}, {columns, kInt8StripColumns});
        std::vector<int64_t> loads(partition.threads);
        for (int64_t task = 0; task < partition.tasks(); ++task) {
          ASSERT_LE(partition.Block(task).rows, max_block_rows);
          *std::ranges::min_element(loads) += coverage.Add(partition.Block(task));
        }
        ASSERT_TRUE(coverage.IsExact());
        ExpectBalanced(loads, coverage.tiles());
        EXPECT_LE(partition.threads, workers);
        EXPECT_GE(partition.threads,
                  std::min<int64_t>({workers, rows * k * columns >> 19, coverage.tiles()}));
      }
    }
  }
}

TEST(Int8PartitionTest, ScratchGrowsOnlyWithTheThreadsThatHaveWork) {
  EXPECT_EQ(Int8GemmScratchBytes({1, 384, 384}, 128), Int8GemmScratchBytes({1, 384, 384}, 1));
  EXPECT_EQ(Int8GemmScratchBytes({4, 9000, 128}, 128), Int8GemmScratchBytes({4, 9000, 128}, 2));
  for (const auto& [rows, k, columns] : kSizes) {
    for (int workers = 1; workers <= 128; ++workers) {
      const int64_t bytes = Int8GemmScratchBytes({rows, k, columns}, workers);
      EXPECT_LE(bytes, workers * Int8GemmScratchBytes({rows, k, columns}, 1));
      EXPECT_GE(bytes, Int8GemmScratchBytes({rows / 2, k, columns}, workers));
    }
  }
}

// Runs tasks on this thread, as the highest-numbered workers. It is interrupted from a given check
// on.
class ManyWorkers final : public Parallel {
 public:
  explicit ManyWorkers(int workers, int checks_passed = 1 << 30)
      : workers_(workers), checks_left_(checks_passed) {}

  int workers() const override { return workers_; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    for (int64_t task = 0; task < tasks; ++task) {
      body(task, workers_ - 1 - static_cast<int>(task % workers_));
    }
  }
  bool Interrupted() const override { return --checks_left_ < 0; }

 private:
  int workers_;
  mutable int checks_left_;
};

// Small whole numbers, whose sums are exact in any order.
template <typename T>
std::vector<T> SmallNumbers(int64_t count, int seed) {
  std::vector<T> numbers;
  for (const float x : RandomFloats(count, seed)) numbers.push_back(static_cast<int>(2 * x + 2));
  return numbers;
}

TEST(GemmPartitionTest, BothGemmsAreExactOnManyThreads) {
  constexpr int64_t kRows = 45;
  constexpr int64_t kK = 1500;
  constexpr int64_t kColumns = 150;
  const auto a = SmallNumbers<uint8_t>(kRows * kK, 0);
  const auto b = SmallNumbers<uint8_t>(kK * kColumns, 1);
  std::vector<int32_t> expected(kRows * kColumns);
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    for (int64_t k = 0; k < kK; ++k) {
      expected[i] += a[i / kColumns * kK + k] * b[k * kColumns + i % kColumns];
    }
  }
  const std::vector<float> float_a(a.begin(), a.end());
  const std::vector<float> float_b(b.begin(), b.end());
  const PackedWeights weights = *PackedWeights::Pack({float_b.data(), kK, kColumns, kColumns, 1});
  const PackedInt8 int8_weights = *PackedInt8::Pack({b.data(), true, kK, kColumns, kColumns, 1});
  for (const int workers : {1, 2, 3, 7, 16, 48, 128}) {
    ManyWorkers parallel(workers);
    // Adding to C shows a block that is computed twice.
    std::vector<float> floats(expected.size());
    Gemm({kRows,
          float_a.data(),
          kK,
          weights,
          floats.data(),
          kColumns,
          {.residual = floats.data(), .residual_stride = kColumns}},
         parallel);
    EXPECT_TRUE(std::ranges::equal(floats, expected)) << workers;

    std::vector<int32_t> ints(expected.size());
    const Buffer scratch = *Buffer::Allocate(Int8GemmScratchBytes({kRows, kK, kColumns}, workers));
    Int8Gemm({.rows = kRows,
              .a = a.data(),
              .a_stride = kK,
              .b = &int8_weights,
              .c = ints.data(),
              .c_stride = kColumns},
             scratch.data(), parallel);
    EXPECT_EQ(ints, expected) << workers;
  }
}

// Every row of A, and every panel of B, is the same memory, so that a huge GEMM needs little.
TEST(GemmPartitionTest, AHugeGemmStopsSoonWhateverItsShape) {
  constexpr int64_t kK = 1 << 16;
  const std::vector<float> ones(kK * PanelWidth(), 1);
  for (const auto& [rows, columns] : {std::pair(1, 100'000), {1000, 1000}, {100'000, 1}}) {
    std::vector<float> c(int64_t{rows} * columns);
    ManyWorkers parallel(1, 1);
    Gemm({rows, ones.data(), 0, {ones.data(), kK, columns, 0}, c.data(), columns}, parallel);
    EXPECT_LE(std::ranges::count(c, kK) * kK, int64_t{1} << 30) << rows << "x" << columns;
  }
}

}  // namespace
}  // namespace onnxd::simd
