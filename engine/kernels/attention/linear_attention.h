// Linear attention, in which a state S of [key_size, value_size] summarizes all the past tokens:
//   S = exp(decay) * S
//   S += key * (rate * (value - S' * key))'    or, without a rate,  S += key * value'
//   output = scale * S' * query
#pragma once

#include <cstdint>

namespace onnxd::simd {

// One token of one head.
struct LinearAttentionToken {
  int64_t key_size;
  int64_t value_size;
  const float* key;
  const float* value;
  // Optional. One number for each element of the key, or one for all if `decay_step` is 0.
  const float* decay;
  int64_t decay_step;
  // Optional scalar.
  const float* rate;
};

// `scratch` has value_size floats.
void UpdateLinearState(const LinearAttentionToken& token, float* state, float* scratch);

void ReadLinearState(const float* state, int64_t key_size, int64_t value_size, const float* query,
                     float scale, float* output);

}  // namespace onnxd::simd
