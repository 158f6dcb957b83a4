#include "engine/base/text.h"

#include <utf8_validity.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace onnxd {

std::string Printable(std::string_view bytes) {
  std::string text;
  const auto escape = [&text](char byte) {
    absl::StrAppendFormat(&text, "\\x%02x", static_cast<uint8_t>(byte));
  };
  while (!bytes.empty()) {
    const size_t valid = utf8_range::SpanStructurallyValid(bytes);
    for (size_t i = 0; i < valid; ++i) {
      const auto byte = static_cast<uint8_t>(bytes[i]);
      // Terminals also obey the controls U+0080 to U+009F.
      if (byte == 0xc2 && static_cast<uint8_t>(bytes[i + 1]) < 0xa0) {
        escape(bytes[i]);
        escape(bytes[++i]);
      } else if (byte < 0x20 || byte == 0x7f) {
        escape(bytes[i]);
      } else {
        text += bytes[i];
      }
    }
    if (valid == bytes.size()) break;
    escape(bytes[valid]);
    bytes.remove_prefix(valid + 1);
  }
  return text;
}

std::string Quoted(std::string_view bytes) {
  constexpr size_t kKeptAtEachEnd = 150;
  if (bytes.size() <= 2 * kKeptAtEachEnd) return absl::StrCat("\"", Printable(bytes), "\"");
  return absl::StrCat("\"", Printable(bytes.substr(0, kKeptAtEachEnd)), "...",
                      Printable(bytes.substr(bytes.size() - kKeptAtEachEnd)), "\"");
}

std::string HumanBytes(int64_t bytes) {
  if (bytes < 1000) return absl::StrCat(bytes, " B");
  double amount = static_cast<double>(bytes) / 1000;
  for (const char* unit : {"kB", "MB", "GB", "TB", "PB"}) {
    if (amount < 1000) return absl::StrFormat("%.1f %s", amount, unit);
    amount /= 1000;
  }
  return absl::StrFormat("%.1f EB", amount);
}

std::string Counted(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace onnxd
