#include "server/processors/text/base/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <span>

#include "absl/strings/ascii.h"

namespace onnxd::tokenizing {
namespace {

#include "server/processors/text/base/unicode_tables.inc"

// `edges` lists the code points at which membership changes, starting outside the class.
bool IsIn(std::span<const char32_t> edges, char32_t c) {
  return c >= edges.front() && (std::ranges::upper_bound(edges, c) - edges.begin()) % 2 == 1;
}

// How many bytes at the start of `bytes`, which is invalid there, could begin a character. At
// least 1.
size_t InvalidSequenceSize(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xE0 || lead > 0xF4 || bytes.size() < 2) return 1;
  const auto second = static_cast<uint8_t>(bytes[1]);
  const uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (second < least || second > most) return 1;
  return bytes.size() > 2 && IsContinuation(bytes[2]) ? 3 : 2;
}

}  // namespace

size_t CountChars(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuation);
}

bool IsAscii(std::string_view bytes) {
  uint8_t all = 0;
  for (const char byte : bytes) all |= static_cast<uint8_t>(byte);
  return all < 0x80;
}

size_t ValidUtf8Prefix(std::string_view bytes) {
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  size_t at = 0;
  while (at < bytes.size()) {
    utf8proc_int32_t c = 0;
    const utf8proc_ssize_t size =
        data[at] < 0x80 ? 1 : utf8proc_iterate(data + at, bytes.size() - at, &c);
    if (size < 0) break;
    at += size;
  }
  return at;
}

std::string RepairUtf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = ValidUtf8Prefix(bytes);
    text += bytes.substr(0, valid);
    if (valid == bytes.size()) return text;
    text += kReplacementCharacter;
    bytes.remove_prefix(valid + InvalidSequenceSize(bytes.substr(valid)));
  }
}

bool IsNumeric(char32_t c) {
  if (c < 0x80) return absl::ascii_isdigit(c);
  const utf8proc_category_t category = utf8proc_category(c);
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

bool IsPunctuation(char32_t c) { return c < 0x80 ? absl::ascii_ispunct(c) : IsIn(kPunctuation, c); }
bool IsBertControl(char32_t c) { return (c < ' ' || c > '~') && IsIn(kBertControls, c); }
bool IsNonspacingMark(char32_t c) { return IsIn(kNonspacingMarks, c); }
bool IsMark(char32_t c) { return IsIn(kMarks, c); }
bool HasNormalizationData(char32_t c) { return IsIn(kWithNormalizationData, c); }

}  // namespace onnxd::tokenizing
