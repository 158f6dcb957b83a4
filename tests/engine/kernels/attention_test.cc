// The attention kernel on every target against a scalar loop, and its partition into tasks.
#include "engine/kernels/attention/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "engine/kernels/gemm/paired.h"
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
  Problem(int64_t queries, int64_t keys, int64_t size = 19)
      : numbers(RandomFloats(std::max(queries, keys) * (5 * size + 5), 7)),
        bias(RandomFloats(keys, 8)),
        out_(2 * queries * (size + 2)) {
    const int64_t stride = 5 * size + 5;
    args = {.sizes = {1, 2, queries, keys, size, size + 2},
            .query = {numbers.data(), 0, size, stride},
            .key = {numbers.data() + size + 11, 0, size, stride},
            .value = {numbers.data() + 3 * size + 1, 0, size + 2, stride},
            .output = {out_.data(), 0, size + 2, 2 * size + 4},
            .scale = 0.7f,
            .masks = {{.bias = {bias.data(), 0, 0, 0}}}};
  }

  void Place(const SequenceExtent& extent) {
    args.extent = [extent](int64_t) { return extent; };
  }

  // Checks the last query, and every `step`th before it.
  void ExpectRight(int workers, int64_t step = 1) {
    constexpr std::byte kUntouched{0x7f};
    const int64_t bytes = AttentionScratchBytes(args.sizes, workers);
    std::vector<std::byte> scratch(2 * bytes, kUntouched);
    ManyWorkers parallel(workers);
    Attend(args, scratch.data(), parallel);
    EXPECT_EQ(std::count(scratch.begin() + bytes, scratch.end(), kUntouched), bytes);
    for (int64_t query = args.sizes.queries - 1; query >= 0; query -= step) {
      ExpectRow(0, query);
      ExpectRow(1, query);
    }
  }

  // An element of `array`, in the second head.
  float& At(const HeadArray<const float>& array, int64_t row, int64_t column) {
    return numbers[array.At(0, 1, row) + column - numbers.data()];
  }
  const std::vector<float>& output() const { return out_; }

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

// With no mask, these sizes run on paired products where the CPU gains from them.
Problem LongProblem(int64_t queries, int64_t keys, int64_t size) {
  Problem problem(queries, keys, size);
  problem.args.masks.clear();
  problem.args.scale = 32.0f / static_cast<float>(size);
  return problem;
}

TEST(AttentionTest, LongSequencesWithoutAMaskMatchTheDefinition) {
  OnEveryTarget([] {
    // The last slice of keys is whole, too short for a pair, or neither.
    LongProblem(449, 480, 32).ExpectRight(1, 13);
    LongProblem(461, 481, 67).ExpectRight(2, 13);
    LongProblem(448, 458, 126).ExpectRight(1, 29);
    // Three threads split each head into six parts.
    LongProblem(2700, 449, 32).ExpectRight(3, 97);

    // A mask of zeros takes the other path, which rounds differently.
    Problem problem = LongProblem(448, 448, 40);
    problem.ExpectRight(1, 100);
    const std::vector<float> unmasked = problem.output();
    std::ranges::fill(problem.bias, 0.0f);
    problem.args.masks.push_back({.bias = {problem.bias.data(), 0, 0, 0}});
    problem.ExpectRight(1, 100);
    const bool pairs = PairedCost({.rows = 256, .b = {.k = 288, .columns = 1024}}) < 1;
    EXPECT_EQ(unmasked != problem.output(), pairs);
  });
}

TEST(AttentionTest, LongSequencesStayAccurateWithUnusualValues) {
  const auto check = [](absl::FunctionRef<void(Problem&)> change) {
    Problem problem = LongProblem(448, 450, 32);
    change(problem);
    OnEveryTarget([&] { problem.ExpectRight(1, 21); });
  };
  check([](Problem& p) { p.At(p.args.query, 447, 31) = kNan; });
  check([](Problem& p) { p.At(p.args.key, 300, 31) = kNan; });
  check([](Problem& p) { p.At(p.args.value, 449, 33) = kNan; });
  // A large feature of the keys, which the queries ignore.
  check([](Problem& p) {
    for (int64_t i = 0; i < 450; ++i) {
      p.At(p.args.key, i, 20) *= 1e4f;
      p.At(p.args.query, i, 20) = 0;
    }
  });
  // A large value that only the first queries attend to.
  check([](Problem& p) {
    p.args.scale = 0.15f;
    for (int64_t i = 0; i < 450; ++i) {
      p.At(p.args.query, i, 20) = i < 100 ? -8 : 16;
      p.At(p.args.key, i, 20) = i == 7 ? -16 : 0;
    }
    p.At(p.args.value, 7, 20) = 1e5f;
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
