// The block formats of GGUF's quantized tensors, as DequantizePacked (ai.onnx, opset 29) specifies
// them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace onnxd {

struct GgufFormat {
  // ONNX's identifier, such as "gguf:q4_0".
  std::string_view name;
  // The number of elements in one block, and its size in bytes.
  int elements;
  int bytes;
  // Decodes one block, which needs no alignment. Every bit pattern is valid.
  void (*decode)(const uint8_t* block, float* out);
};

std::span<const GgufFormat> GgufFormats();

}  // namespace onnxd
