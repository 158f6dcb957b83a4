// Attention on keys and values that stay in pages, in the layout that the products read:
//   output = softmax(cap(scale * query * key') + bias) * value
// One call serves any number of sequences, each with one new token or many.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "engine/base/memory.h"
#include "engine/base/parallel.h"

namespace onnxd::simd {

inline constexpr int64_t kPageTokens = 64;

// One layer's part of each page. Pages are aligned to kAlignment.
struct PagedHeads {
  // Rows of values are padded to whole vectors.
  int64_t ValueStride() const { return RoundUp(value_size, 16); }
  int64_t FloatsPerHead() const { return kPageTokens * (key_size + ValueStride()); }
  int64_t Floats() const { return heads * FloatsPerHead(); }

  int64_t heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  // In floats, from the start of a page.
  int64_t offset = 0;
};

// The keys that one token attends to.
struct VisibleKeys {
  // Consecutive tokens with the same `pages` are of one sequence, and have ascending positions.
  float* const* pages;
  int64_t begin;
  int64_t end;
  // Null, or [query heads, end] with a stride that may be 0.
  const float* bias;
  int64_t bias_head_stride;
};

// [tokens, heads, size], with the heads of a token side by side.
struct TokenRows {
  const float* data = nullptr;
  int64_t stride = 0;
};

// An RMS normalization of each head, if it has weights.
struct HeadNorm {
  const float* weights = nullptr;
  float epsilon = 0;
};

struct PagedAttentionArgs {
  PagedHeads cache;
  // A multiple of the cache's heads. Consecutive ones share a head.
  int64_t query_heads = 0;
  std::span<const VisibleKeys> tokens;

  TokenRows query;
  // If given, each token's key and value are first stored as the last that it sees.
  TokenRows key;
  TokenRows value;
  // [tokens, query_heads, value_size].
  float* output = nullptr;

  // The queries and the new keys are normalized, and then rotated by [tokens, pairs] angles.
  HeadNorm query_norm;
  HeadNorm key_norm;
  const float* cosines = nullptr;
  const float* sines = nullptr;
  int64_t pairs = 0;
  // If true, pair i is elements 2i and 2i + 1. Otherwise it is elements i and pairs + i.
  bool interleaved = false;

  float scale = 1;
  // If above 0, cap(x) is softcap * tanh(x).
  float softcap = 0;
  // Null, or a logit for each query head that adds to the softmax's denominator alone.
  const float* sinks = nullptr;
};

// It does not depend on the number of tokens or keys.
int64_t PagedAttentionScratchBytes(const PagedHeads& cache, int workers);

// A token's result does not depend, in any bit, on the other tokens or on the number of threads.
// A token whose scores are all minus infinity gets zeros. Stops early once the run is interrupted.
void AttendPaged(const PagedAttentionArgs& args, std::byte* scratch, Parallel& parallel);

// Stores [heads, count, size] keys and values as the first `count` tokens of the pages.
void FillPages(const PagedHeads& cache, const float* keys, const float* values, int64_t count,
               float* const* pages, Parallel& parallel);

}  // namespace onnxd::simd
