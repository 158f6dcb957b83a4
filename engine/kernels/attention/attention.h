// Scaled dot-product attention, a block of queries at a time, so that the scores stay in cache:
//   output = softmax(masks(cap(scale * query * key'))) * value
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>

#include "absl/container/inlined_vector.h"
#include "engine/base/parallel.h"
#include "engine/kernels/attention/partition.h"
#include "engine/tensor/shape.h"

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

// An Add or a Where on the scores. Its array is [queries, keys], with a column stride of 0 or 1.
struct ScoreMask {
  // Added to the scores, unless there is a condition.
  HeadArray<const float> bias;
  // The scores whose condition equals `fills_when` are replaced by `fill`, even if they are NaN.
  HeadArray<const bool> condition;
  bool fills_when = false;
  float fill = 0;
};

// The position of one sample's queries relative to its keys.
struct SequenceExtent {
  // The position of the first query, which may be negative. Key k is at position k.
  int64_t first_query = 0;
  // Keys from this index on are padding. Padding keys and values are not read, except to output the
  // pre-mask scores.
  int64_t valid_keys = kMaxElements;
  // The masks' column for key 0.
  int64_t first_mask_column = 0;
};

// Selects which rows of attention weights become all 0 where a plain softmax would give NaN. A
// query with no key in its window always gets a zero row.
enum class ZeroRows : uint8_t {
  kNone,
  kFullyMasked,  // Every score is minus infinity, or every element of a bias is.
  kAnyNan,
};

enum class ScoreStage : uint8_t { kScaled, kCapped, kMasked, kNormalized };

// A dense [batch, heads, queries, keys] copy of the scores as they are after `stage`.
struct ScoreOutput {
  float* data = nullptr;
  int64_t keys = 0;
  ScoreStage stage = ScoreStage::kScaled;
  // The score that stage kMasked reports for padding and for keys outside the window.
  float hidden = -std::numeric_limits<float>::infinity();
};

struct AttentionArgs {
  AttentionSizes sizes;
  // The columns of the query and the output are contiguous.
  HeadArray<const float> query;  // [queries, head_size]
  HeadArray<const float> key;    // [keys, head_size]
  HeadArray<const float> value;  // [keys, value_head_size]
  HeadArray<float> output;       // [queries, value_head_size]

  // How many consecutive query heads share one head of keys and values.
  int64_t group = 1;
  float scale = 1;
  // A further factor, which is applied before the dot products and so keeps them from overflowing.
  float operand_scale = 1;
  // If above 0, cap(x) is softcap * tanh(x / softcap).
  float softcap = 0;

  // The query at position p sees the keys from p - left_window to p + right_window, so a right
  // window of 0 is a causal mask. Windows and positions are at most kMaxElements in size.
  int64_t left_window = kUnbounded;
  int64_t right_window = kUnbounded;
  // Optional. Like `edit_scores`, it is called from several threads.
  std::function<SequenceExtent(int64_t sample)> extent;

  // Optional callback for a mask that is too large to store. It receives one query's scores from
  // `first_key` on, before the other masks.
  std::function<void(int64_t head, int64_t position, int64_t first_key, std::span<float> scores)>
      edit_scores;
  // Applied in this order.
  absl::InlinedVector<ScoreMask, 2> masks;
  // Optional attention sinks: one extra logit per head, which adds to the softmax denominator but
  // has no value vector.
  const float* sinks = nullptr;
  ZeroRows zero_rows = ZeroRows::kNone;

  // Optional.
  ScoreOutput scores;

  static constexpr int64_t kUnbounded = 4 * kMaxElements;
};

int64_t AttentionScratchBytes(const AttentionSizes& sizes, int workers);

// Stops early once the run is interrupted.
void Attend(const AttentionArgs& args, std::byte* scratch, Parallel& parallel);

}  // namespace onnxd::simd
