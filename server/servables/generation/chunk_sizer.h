// How many prompt tokens one step of a generator takes.
#pragma once

#include <cstdint>

namespace onnxd {

// Learns from the wall time of steps, so it follows the model, the threads that are granted and the
// growing cost of attention. Not thread-safe.
class ChunkSizer {
 public:
  static constexpr int64_t kLongestChunk = 512;

  explicit ChunkSizer(double flops_per_token);

  // For a step that others wait for: `streams` that each get a token from it, or other models.
  int64_t ShortChunk(int64_t streams) const;
  // For a step that nobody waits for. It is long enough to run at the multipliers' speed.
  int64_t LongChunk() const;

  double EstimateSeconds(int64_t prompt_tokens) const;
  void Record(int64_t streams, int64_t prompt_tokens, double seconds);

  // After a step of `prompt_tokens` has run out of memory or time, keeps chunks below half of that
  // until a step has no prompt.
  void Shrink(int64_t prompt_tokens) { ceiling_ = prompt_tokens / 2; }

 private:
  // Of steps with a prompt, their reading of the weights included.
  double seconds_per_token_;
  // Of steps without one.
  double stream_step_seconds_ = 0;
  int64_t ceiling_ = kLongestChunk;
};

}  // namespace onnxd
