// The attention kernel on every target against a scalar loop, and its partition into tasks.
#include "engine/kernels/attention/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "tests/engine/kernels/kernel_testing.h"

namespace onnxd::simd {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Splits work as a pool would, but stays on this thread. It uses its last workers first, so a
// kernel that sizes its scratch memory for fewer writes out of bounds unless it numbers them from
// 0.
class ManyWorkers final : public Parallel {
 public:
  explicit ManyWorkers(int workers) : workers_(workers) {}

  int workers() const override { return workers_; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    for (int64_t task = 0; task < tasks; ++task)
      body(task, workers_ - 1 - static_cast<int>(task % workers_));
  }

 private:
  int workers_;
};

// Two heads of one sample, whose operands are interleaved in one array.
class Problem {
 public:
  Problem(int64_t queries, int64_t keys)
      : numbers(RandomFloats(std::max(queries, keys) * 100, 7)),
        bias(RandomFloats(keys, 8)),
        out_(2 * queries * 21) {
    args = {.sizes = {1, 2, queries, keys, 19, 21},
            .query = {numbers.data(), 0, 19, 100},
            .key = {numbers.data() + 30, 0, 19, 100},
            .value = {numbers.data() + 58, 0, 21, 100},
            .output = {out_.data(), 0, 21, 42},
            .scale = 0.7f,
            .masks = {{.bias = {bias.data(), 0, 0, 0}}}};
  }

  void Place(const SequenceExtent& extent) {
    args.extent = [extent](int64_t) { return extent; };
  }

  void ExpectRight(int workers) {
    constexpr std::byte kUntouched{0x7f};
    const int64_t bytes = AttentionScratchBytes(args.sizes, workers);
    std::vector<std::byte> scratch(2 * bytes, kUntouched);
    ManyWorkers parallel(workers);
    Attend(args, scratch.data(), parallel);
    EXPECT_EQ(std::count(scratch.begin() + bytes, scratch.end(), kUntouched), bytes);
    for (int64_t i = 0; i < 2 * args.sizes.queries; ++i) ExpectRow(i % 2, i / 2);
  }

  std::vector<float> numbers;
  std::vector<float> bias;
  AttentionArgs args;

 private:
  double Score(int64_t head, int64_t query, int64_t key) const {
    double score = 0;
    for (int64_t i = 0; i < args.sizes.head_size; ++i)
      score += args.scale * args.query.At(0, head, query)[i] * args.key.At(0, head, key)[i];
    for (const ScoreMask& mask : args.masks) {
      if (mask.condition.data == nullptr) {
        score += mask.bias.At(0, head, query)[key];
      } else if (mask.condition.At(0, head, query)[key] == mask.fills_when) {
        score = mask.fill;
      }
    }
    return score;
  }

  void ExpectRow(int64_t head, int64_t query) const {
    const SequenceExtent extent = args.extent ? args.extent(0) : SequenceExtent{};
    const int64_t position = extent.first_query + query;
    const int64_t end =
        std::min({args.sizes.keys, extent.valid_keys, position + args.right_window + 1});
    const int64_t begin = std::max<int64_t>(position - args.left_window, 0);
    double total = args.sinks != nullptr ? std::exp(args.sinks[head]) : 0;
    std::vector<double> sums(args.sizes.value_head_size);
    for (int64_t key = begin; key < end; ++key) {
      const double weight = std::exp(Score(head, query, key));
      total += weight;
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * args.value.At(0, head, key)[i];
    }
    const bool is_zero = begin >= end || (total == 0 && args.zero_rows != ZeroRows::kNone) ||
                         (std::isnan(total) && args.zero_rows == ZeroRows::kAnyNan);
    for (size_t i = 0; i < sums.size(); ++i) {
      const double expected = is_zero ? 0 : sums[i] / total;
      const float actual = args.output.At(0, head, query)[i];
      if (std::isnan(expected)) {
        ASSERT_TRUE(std::isnan(actual)) << actual;
      } else {
        ASSERT_NEAR(actual, expected, 3e-6 * std::max(1.0, std::abs(expected))) << query;
      }
    }
  }

  std::vector<float> out_;
};

TEST(AttentionTest, MatchesItsDefinition) {
  OnEveryTarget([] {
    for (const int64_t queries : {1, 2, 3, 17, 203}) {
      for (const bool causal : {false, true}) {
        Problem problem(queries, queries + 4);
        problem.Place({.first_query = 4});
        if (causal) problem.args.right_window = 0;
        problem.ExpectRight(3);
      }
    }
  });
}

TEST(AttentionTest, LongSequencesStayAccurate) {
  OnEveryTarget([] {
    // The last slice of keys is whole, or has one key.
    Problem(9, 512).ExpectRight(1);
    Problem(30, 513).ExpectRight(2);

    // Equal terms round the same way at every step. One running sum of 1,024 would be off by 1e-5.
    Problem even(9, 2048);
    even.args.masks.clear();
    even.args.scale = 0;
    std::ranges::fill(even.numbers, 1.6f);
    even.ExpectRight(1);

    // One feature of the values is far larger than the others, which keep their precision.
    Problem units(30, 450);
    for (size_t i = 70; i < units.numbers.size(); i += 100) units.numbers[i] += 1e4f;
    units.ExpectRight(1);
  });
}

TEST(AttentionTest, ShortSequencesTakeEveryFormOfMask) {
  OnEveryTarget([] {
    for (const int64_t queries : {3, 16, 17, 33, 64}) {
      for (const int64_t keys : {1, 7, 32, 64, 65}) {
        Problem problem(queries, keys);
        std::vector<float> bias = RandomFloats(2 * queries * keys, 9);
        problem.args.masks.push_back({.bias = {bias.data(), 0, queries * keys, keys}});
        problem.ExpectRight(1);
        // A mask of zeros is skipped, so one term in its last place must still be found.
        std::ranges::fill(bias, 0.0f);
        bias.back() = -3;
        const std::array<bool, 65> never = {};
        problem.args.masks.push_back({.condition = {never.data()}, .fills_when = true});
        problem.ExpectRight(1);
        problem.Place({.valid_keys = keys / 2});
        problem.ExpectRight(1);
      }
    }
  });
}

TEST(AttentionTest, WindowsAndPaddingHideKeys) {
  OnEveryTarget([] {
    for (const int64_t queries : {2, 150}) {
      for (const int64_t first_query : {-5, 0, 83}) {
        for (const int64_t left_window : {0, 21}) {
          Problem problem(queries, 200);
          problem.Place({.first_query = first_query, .valid_keys = 171});
          std::fill(problem.numbers.begin() + 171 * 100, problem.numbers.end(), kNan);
          problem.args.left_window = left_window;
          problem.args.right_window = 3;
          problem.ExpectRight(16);
        }
      }
    }
  });
}

TEST(AttentionTest, AConditionReplacesScoresThatAreNotFinite) {
  OnEveryTarget([] {
    for (const int64_t queries : {1, 9}) {
      for (const bool fills_when : {false, true}) {
        Problem problem(queries, 37);
        std::array<bool, 37> condition;
        for (int key = 0; key < 37; ++key) {
          condition[key] = (key % 3 == 0) == fills_when;
          if (key % 3 == 0) problem.bias[key] = key % 2 == 0 ? kNan : kInfinity;
        }
        problem.args.masks.push_back(
            {.condition = {condition.data()}, .fills_when = fills_when, .fill = -2});
        problem.ExpectRight(1);
      }
    }
  });
}

TEST(AttentionTest, SplittingTheKeysChangesNoResult) {
  OnEveryTarget([] {
    const std::array<float, 2> sinks = {6, -1};
    for (const int workers : {1, 3, 128}) {
      for (const ZeroRows rows : {ZeroRows::kNone, ZeroRows::kFullyMasked, ZeroRows::kAnyNan}) {
        Problem problem(2, 1100);
        problem.args.zero_rows = rows;
        std::fill_n(problem.bias.begin(), 600, -kInfinity);
        problem.ExpectRight(workers);
        problem.args.sinks = sinks.data();
        problem.ExpectRight(workers);
        problem.args.sinks = nullptr;
        problem.bias[1000] = kNan;
        problem.ExpectRight(workers);
        std::ranges::fill(problem.bias, -kInfinity);
        problem.ExpectRight(workers);
      }
    }
  });
}

TEST(AttentionTest, HugeValuesDoNotOverflow) {
  OnEveryTarget([] {
    const float huge = 2e38f;
    for (const int64_t queries : {1, 9}) {
      Problem problem(queries, 20);
      const std::vector<float> values(21, huge);
      problem.args.value = {values.data()};
      problem.ExpectRight(1);
    }
  });
}

constexpr std::array<AttentionSizes, 7> kShapes = {{{1, 1, 1, 1, 8, 8},
                                                    {1, 9, 1, 30, 64, 64},
                                                    {1, 9, 1, 8192, 64, 64},
                                                    {3, 12, 2, 1000, 64, 64},
                                                    {1, 12, 128, 128, 64, 64},
                                                    {1, 1, 4097, 4097, 64, 32},
                                                    {64, 12, 384, 384, 32, 32}}};

AttentionHardware HardwareWith(int workers) { return {workers, 6, 1 << 17}; }

TEST(AttentionPartitionTest, EveryTaskAndWorkerHasWork) {
  for (const AttentionSizes& sizes : kShapes) {
    for (int workers = 1; workers <= 128; ++workers) {
      const AttentionPartition parts = PartitionAttention(sizes, HardwareWith(workers));
      EXPECT_EQ(parts.tasks, sizes.batch * sizes.heads * parts.query_parts * parts.key_parts);
      EXPECT_LE(parts.block_queries, kMaxBlockQueries);
      EXPECT_LT((parts.query_parts - 1) * parts.block_queries, sizes.queries);
      EXPECT_LE(parts.key_parts, sizes.keys);
      EXPECT_TRUE(parts.key_parts == 1 || (parts.in_place && sizes.batch * sizes.heads < workers));
      EXPECT_GE(parts.workers, 1);
      EXPECT_LE(parts.workers, std::min<int64_t>(workers, parts.tasks / parts.grain));
      EXPECT_EQ(PartitionAttention(sizes, HardwareWith(workers), false).key_parts, 1);
    }
  }
}

TEST(AttentionPartitionTest, LongSequencesKeepEveryThreadBusy) {
  for (int workers = 1; workers <= 128; ++workers) {
    for (const AttentionSizes& sizes : {kShapes[2], kShapes[5], kShapes[6]})
      EXPECT_EQ(PartitionAttention(sizes, HardwareWith(workers)).workers, workers);
  }
}

TEST(AttentionPartitionTest, ScratchMemoryStopsGrowingWithThreadsThatHaveNoTask) {
  EXPECT_EQ(AttentionScratchBytes(kShapes[1], 128), AttentionScratchBytes(kShapes[1], 2));
  const AttentionSizes two_heads = {1, 2, 16, 4096, 64, 64};
  for (int workers = 2; workers <= 128; ++workers)
    EXPECT_EQ(AttentionScratchBytes(two_heads, workers), 2 * AttentionScratchBytes(two_heads, 1));
}

}  // namespace
}  // namespace onnxd::simd
