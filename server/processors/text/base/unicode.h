// UTF-8, and the classes of characters as `tokenizers` knows them. Unless a function says
// otherwise, its text must be valid UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace onnxd::tokenizing {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

// The length in bytes of the character that starts with `lead`.
inline size_t CharSize(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

// Reads the character at `at`, and moves past it.
inline char32_t NextChar(std::string_view text, size_t& at) {
  const size_t size = CharSize(text[at]);
  char32_t c = static_cast<uint8_t>(text[at++]);
  if (size == 1) return c;
  c &= 0x7FU >> size;
  for (size_t i = 1; i < size; ++i) c = c << 6 | (text[at++] & 0x3F);
  return c;
}

// Reads the character before `at`, and moves to its start.
inline char32_t PreviousChar(std::string_view text, size_t& at) {
  --at;
  while (IsContinuation(text[at])) --at;
  size_t start = at;
  return NextChar(text, start);
}

// The first position at or after `at` whose character is not in the class.
template <typename Class>
size_t SkipForward(std::string_view text, size_t at, Class is_member) {
  for (size_t next = at; at < text.size() && is_member(NextChar(text, next));) at = next;
  return at;
}

// The start of the run of the class's characters that ends at `at`.
template <typename Class>
size_t SkipBackward(std::string_view text, size_t at, Class is_member) {
  for (size_t next = at; at > 0 && is_member(PreviousChar(text, next));) at = next;
  return at;
}

size_t CountChars(std::string_view text);

// These three take any bytes.
bool IsAscii(std::string_view bytes);
// The length of the longest prefix that is valid UTF-8.
size_t ValidUtf8Prefix(std::string_view bytes);
// Puts U+FFFD in place of each maximal invalid subsequence, as the Unicode standard recommends.
std::string RepairUtf8(std::string_view bytes);

// Unicode's White_Space property.
inline bool IsWhitespace(char32_t c) {
  if (c < 0x80) return c == ' ' || (c >= '\t' && c <= '\r');
  return c == 0x85 || c == 0xA0 || c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 ||
         c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}
// Category N.
bool IsNumeric(char32_t c);

// `tokenizers` takes the classes below from Unicode 8 and 9, and models were trained with them. So
// they come from tables of our own, and not from utf8proc, which follows the latest version.

// Category P, and all of ASCII's symbols.
bool IsPunctuation(char32_t c);
// What BERT's normalizer drops: categories Cc, Cf and Co and U+FFFD, but not tab, CR and LF.
bool IsBertControl(char32_t c);
// Category Mn, among the characters that NFD leaves.
bool IsNonspacingMark(char32_t c);
// Category M.
bool IsMark(char32_t c);
// Whether the character has a decomposition or a combining class.
bool HasNormalizationData(char32_t c);

}  // namespace onnxd::tokenizing
