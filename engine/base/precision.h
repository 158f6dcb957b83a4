#pragma once

#include <cstdint>

namespace onnxd {

// The precision of a float32 model's large matmuls and convolutions.
enum class Precision : uint8_t {
  kFloat32,
  // Constant weights and the activations that they multiply are rounded to bfloat16. The sums, and
  // every tensor between nodes, stay float32.
  kBFloat16,
};

}  // namespace onnxd
