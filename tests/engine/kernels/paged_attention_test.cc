// Attention on pages, on every target, against a scalar loop in float64.
#include "engine/kernels/attention/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "tests/engine/kernels/kernel_testing.h"
#include "tests/engine/pretended_workers.h"

namespace onnxd::simd {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Memory that the kernel has not written must not reach a result.
Buffer Nans(int64_t floats) {
  Buffer buffer = *Buffer::Allocate(floats * int64_t{sizeof(float)});
  std::fill_n(buffer.data<float>(), floats, kNan);
  return buffer;
}

struct Sequence {
  int64_t past;
  int64_t added;
};

struct Problem {
  PagedHeads cache;
  int64_t group;
  std::vector<Sequence> sequences;
  int64_t window = 1000;
  bool has_bias = false;
  bool has_sinks = false;
  float softcap = 0;
};

// One sequence's pages, and its [heads, length, size] keys and values.
struct Held {
  Held(const PagedHeads& cache, const Sequence& sequence, int seed)
      : length(sequence.past + sequence.added),
        keys(RandomFloats(cache.heads * length * cache.key_size, seed)),
        values(RandomFloats(cache.heads * length * cache.value_size, seed + 100)) {
    for (int64_t page = 0; page < CeilDiv(length, kPageTokens); ++page) {
      pages.push_back(memory.emplace_back(Nans(cache.offset + cache.Floats())).data<float>());
    }
    Serial serial;
    for (int64_t head = 0; head < cache.heads; ++head) {
      const PagedHeads one = {1, cache.key_size, cache.value_size,
                              cache.offset + head * cache.FloatsPerHead()};
      FillPages(one, &keys[head * length * cache.key_size],
                &values[head * length * cache.value_size], sequence.past, pages.data(), serial);
    }
  }

  int64_t length;
  std::vector<float> keys;
  std::vector<float> values;
  std::vector<Buffer> memory;
  std::vector<float*> pages;
};

std::vector<double> Expected(const PagedAttentionArgs& args, const Held& held, int64_t token,
                             int64_t head) {
  const PagedHeads& cache = args.cache;
  const VisibleKeys& keys = args.tokens[token];
  const int64_t first = head / (args.query_heads / cache.heads) * held.length;
  std::vector<double> sums(cache.value_size);
  double total = args.sinks != nullptr ? std::exp(args.sinks[head]) : 0;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    double score = 0;
    for (int64_t i = 0; i < cache.key_size; ++i) {
      score += args.query.data[token * args.query.stride + head * cache.key_size + i] * args.scale *
               held.keys[(first + key) * cache.key_size + i];
    }
    if (args.softcap > 0) score = args.softcap * std::tanh(score);
    if (keys.bias != nullptr) score += keys.bias[head * keys.bias_head_stride + key];
    total += std::exp(score);
    for (int64_t i = 0; i < cache.value_size; ++i) {
      sums[i] += std::exp(score) * held.values[(first + key) * cache.value_size + i];
    }
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

// `output` receives the result.
void ExpectRight(const Problem& problem, int workers, std::vector<float>& output) {
  const PagedHeads& cache = problem.cache;
  const int64_t heads = cache.heads * problem.group;
  const std::vector<float> bias = RandomFloats(heads * 1000, 1);
  std::vector<Held> held;
  std::vector<size_t> owners;
  std::vector<VisibleKeys> tokens;
  std::vector<float> keys;
  std::vector<float> values;
  for (const Sequence& sequence : problem.sequences) {
    const Held& own = held.emplace_back(cache, sequence, std::ssize(held) + 2);
    for (int64_t position = sequence.past; position < own.length; ++position) {
      owners.push_back(held.size() - 1);
      tokens.push_back({own.pages.data(), std::max<int64_t>(position + 1 - problem.window, 0),
                        position + 1, problem.has_bias ? bias.data() : nullptr, 1000});
      for (int64_t row = position; row < cache.heads * own.length; row += own.length) {
        std::copy_n(&own.keys[row * cache.key_size], cache.key_size, std::back_inserter(keys));
        std::copy_n(&own.values[row * cache.value_size], cache.value_size,
                    std::back_inserter(values));
      }
    }
  }
  const std::vector<float> queries = RandomFloats(std::ssize(tokens) * heads * cache.key_size, 0);
  output.assign(tokens.size() * heads * cache.value_size, kNan);
  const PagedAttentionArgs args = {.cache = cache,
                                   .query_heads = heads,
                                   .tokens = tokens,
                                   .query = {queries.data(), heads * cache.key_size},
                                   .key = {keys.data(), cache.heads * cache.key_size},
                                   .value = {values.data(), cache.heads * cache.value_size},
                                   .output = output.data(),
                                   .scale = 0.9f,
                                   .softcap = problem.softcap,
                                   .sinks = problem.has_sinks ? bias.data() : nullptr};
  const Buffer scratch = Nans(PagedAttentionScratchBytes(cache, workers) / int64_t{sizeof(float)});
  PretendedWorkers parallel(workers);
  AttendPaged(args, scratch.data(), parallel);

  const float* actual = output.data();
  for (int64_t token = 0; token < std::ssize(tokens); ++token) {
    for (int64_t head = 0; head < heads; ++head) {
      for (const double expected : Expected(args, held[owners[token]], token, head)) {
        ASSERT_NEAR(*actual++, expected, 1e-5) << "token " << token << ", head " << head;
      }
    }
  }
}

void ExpectRight(const Problem& problem) {
  OnEveryTarget([&] {
    std::vector<float> alone;
    std::vector<float> shared;
    ExpectRight(problem, 1, alone);
    for (const int workers : {2, 7}) {
      ExpectRight(problem, workers, shared);
      EXPECT_TRUE(shared == alone) << workers << " workers change some bits";
    }
  });
}

TEST(PagedAttentionTest, OneTokenAfterAnyPast) {
  for (const int64_t past : {0, 1, 15, 16, 63, 64, 255, 256, 600}) {
    SCOPED_TRACE(past);
    ExpectRight({{3, 64, 64, 32}, 3, {{past, 1}}});
  }
}

TEST(PagedAttentionTest, SequencesOfDifferentLengths) {
  ExpectRight({{2, 19, 21}, 2, {{300, 1}, {0, 70}, {60, 9}, {5, 1}, {250, 13}}});
}

TEST(PagedAttentionTest, AnyGroupAndHeadSize) {
  for (const int64_t group : {1, 4, 5, 7, 29}) {
    for (const int64_t size : {1, 40, 80})
      ExpectRight({{1, size, size}, group, {{70, 1}, {14, 3}}});
  }
}

TEST(PagedAttentionTest, MoreSpansThanCanBeKeptApart) {
  ExpectRight({{1, 1, 1000}, 24, {{999, 1}}});
}

TEST(PagedAttentionTest, WindowsBiasesSinksAndCaps) {
  for (const int64_t window : {1, 20, 290}) {
    ExpectRight({{2, 16, 16},
                 2,
                 {{400, 1}, {280, 30}},
                 window,
                 /*has_bias=*/true,
                 /*has_sinks=*/window != 20,
                 /*softcap=*/window == 20 ? 3.0f : 0});
  }
}

}  // namespace
}  // namespace onnxd::simd
