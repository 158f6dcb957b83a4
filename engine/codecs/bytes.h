// Reads numbers from the bytes of a file.
#pragma once

#include <cstdint>
#include <string_view>

namespace onnxd::codecs {

inline const uint8_t* Bytes(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

// The unsigned number in the `count` bytes from `at`, which must all exist. `count` is at most 4.
inline int64_t BigEndian(std::string_view bytes, size_t at, int count) {
  int64_t value = 0;
  for (int i = 0; i < count; ++i) value = value << 8 | Bytes(bytes)[at + i];
  return value;
}

inline int64_t LittleEndian(std::string_view bytes, size_t at, int count) {
  int64_t value = 0;
  for (int i = count - 1; i >= 0; --i) value = value << 8 | Bytes(bytes)[at + i];
  return value;
}

}  // namespace onnxd::codecs
