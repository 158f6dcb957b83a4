// The block formats of GGUF's quantized tensors, as ONNX's DequantizePacked specifies them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace onnxd {

struct GgufFormat {
  // ONNX's identifier, such as "gguf:q4_0".
  std::string_view name;
  // Of one block.
  int elements;
  int bytes;
  // Decodes one block, which needs no alignment. Every bit pattern is valid.
  void (*decode)(const uint8_t* block, float* out);
};

std::span<const GgufFormat> GgufFormats();

}  // namespace onnxd
