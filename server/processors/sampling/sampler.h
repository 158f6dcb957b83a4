// Chooses each next token from a model's logits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

namespace onnxd {

// They apply in this order. The defaults choose the likeliest token.
struct SamplingOptions {
  // Divides the positive logits of tokens that have occurred, prompt included, and multiplies the
  // negative ones.
  double repetition_penalty = 1;
  // Subtracted for each time that a token has been chosen, and once if it has been at all.
  double frequency_penalty = 0;
  double presence_penalty = 0;
  // 0 is greedy.
  double temperature = 0;
  // 0 keeps all. Each of these three keeps the tokens that tie with the last one kept.
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
};

// For one sequence. It takes a few vectorized passes over the logits, and sorts nothing.
class Sampler {
 public:
  Sampler(const SamplingOptions& options, std::span<const int32_t> prompt);

  // Overwrites the logits. A token whose logit is -infinity is never chosen. It is an error if all
  // are, or if one is NaN or +infinity.
  absl::StatusOr<int32_t> Choose(std::span<float> logits);

 private:
  void Penalize(std::span<float> logits) const;
  size_t Draw(std::span<float> logits, float peak);
  double NextUniform();

  SamplingOptions options_;
  bool penalizes_;
  uint64_t random_state_;
  // The times that each token has been chosen. Those of the prompt start at 0.
  absl::flat_hash_map<int32_t, int32_t> counts_;
};

// `logprobs` is as long as `logits`, and is the same array or does not overlap it.
void LogSoftmax(std::span<const float> logits, std::span<float> logprobs);

// The ids of the `count` largest values, largest first, and of equal ones the lowest id first. It
// leaves out those of -infinity.
std::vector<int32_t> Likeliest(std::span<const float> values, int64_t count);

}  // namespace onnxd
