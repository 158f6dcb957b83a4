// Scaled dot-product attention, a block of queries at a time, so that the scores stay in cache:
//   output = softmax(cap(scale * query * key') + bias) * value
#pragma once

#include <cstdint>
#include <optional>

#include "engine/base/parallel.h"

namespace onnxd::simd {

// An array of [batch, head, row, column]. Strides are in elements, and may be 0 to broadcast.
template <typename T>
struct HeadArray {
  T* At(int64_t batch, int64_t head, int64_t row = 0) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }

  T* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

struct AttentionSizes {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t depth;
  int64_t value_depth;
};

// The steps that the scores go through.
enum class ScoreStage : uint8_t { kCapped, kBiased, kNormalized };

struct AttentionArgs {
  AttentionSizes sizes;
  // The columns of the query and the output are contiguous. Those of the bias are too, or repeat.
  HeadArray<const float> query;  // [queries, depth]
  HeadArray<const float> key;    // [keys, depth]
  HeadArray<const float> value;  // [keys, value_depth]
  HeadArray<const float> bias;   // [queries, keys]; optional
  HeadArray<float> output;       // [queries, value_depth]

  // How many consecutive query heads share one head of keys and values.
  int64_t group = 1;
  float scale = 1;
  // If above 0, cap(x) is softcap * tanh(x / softcap).
  float softcap = 0;
  // If given, query i sees the keys up to i + causal_offset, which is not negative.
  std::optional<int64_t> causal_offset;
  // A row whose softmax is NaN, as when all its keys are masked, gets weights of 0 instead.
  bool nan_as_zero = false;

  // If not null, receives all the scores, dense, as they are after `kept_stage`.
  float* kept_scores = nullptr;
  ScoreStage kept_stage = ScoreStage::kCapped;
};

int64_t AttentionScratchBytes(const AttentionSizes& sizes, int workers);

// Stops early once the run is interrupted.
void Attend(const AttentionArgs& args, float* scratch, Parallel& parallel);

}  // namespace onnxd::simd
