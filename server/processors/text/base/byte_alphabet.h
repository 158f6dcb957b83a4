// GPT-2's byte-level alphabet, which spells each byte as a visible character.
#pragma once

#include <array>
#include <cstdint>

#include "server/processors/text/base/aligned_text.h"

namespace onnxd::tokenizing {

// Latin-1's visible characters stand for themselves. The 68 other bytes follow from U+0100 on.
inline constexpr std::array<char32_t, 256> kCharOfByte = [] {
  std::array<char32_t, 256> chars = {};
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    chars[byte] = visible ? byte : next++;
  }
  return chars;
}();

// The inverse, with -1 for a character outside the alphabet.
inline constexpr std::array<int16_t, 256 + 68> kByteOfChar = [] {
  std::array<int16_t, 256 + 68> bytes = {};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kCharOfByte[byte]] = static_cast<int16_t>(byte);
  return bytes;
}();

inline AlignedView SpellBytes(AlignedView in, AlignedText& out) {
  out.Reset(in.size());
  for (size_t at = 0; at < in.size(); ++at) {
    out.Append(kCharOfByte[static_cast<uint8_t>(in.text[at])], in.origins[at]);
  }
  return out.view();
}

}  // namespace onnxd::tokenizing
