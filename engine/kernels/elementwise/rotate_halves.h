// The arithmetic of rotary position embeddings whose pairs lie half a row apart.
#pragma once

#include <cstdint>

namespace onnxd::simd {

struct Angles {
  const float* cosines;
  const float* sines;
};

// For i below `half`, with x = in[i] and y = in[half + i]:
//   out[i] = x * first.cosines[i] - y * first.sines[i]
//   out[half + i] = y * second.cosines[i] + x * second.sines[i]
// `out` is `in`, or overlaps no operand.
void RotateHalves(const float* in, int64_t half, Angles first, Angles second, float* out);

}  // namespace onnxd::simd
