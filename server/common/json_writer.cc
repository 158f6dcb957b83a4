#include "server/common/json_writer.h"

#include <utf8_validity.h>

#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/str_format.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

template <typename T>
JsonWriter& WriteNumber(JsonWriter& json, T value) {
  std::array<char, 32> digits;
  char* end = std::to_chars(digits.begin(), digits.end(), value).ptr;
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return json.Raw("NaN");
    if (std::isinf(value)) return json.Raw(value > 0 ? "Infinity" : "-Infinity");
    // Clients that infer types from JSON would take 1 for an integer, and -0 for 0.
    if (std::string_view(digits.data(), end).find_first_of(".e") == std::string_view::npos) {
      *end++ = '.';
      *end++ = '0';
    }
  }
  return json.Raw({digits.data(), end});
}

}  // namespace

JsonWriter& JsonWriter::String(std::string_view text) {
  if (!utf8_range::IsStructurallyValid(text)) return String(Printable(text));
  Raw("\"");
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte == '"' || byte == '\\') {
      text_ += {'\\', text[i]};
    } else if (byte == '\n') {
      text_ += "\\n";
    } else if (byte < 0x20 || byte == 0x7f) {
      absl::StrAppendFormat(&text_, "\\u%04x", byte);
    } else if (byte == 0xc2 && static_cast<uint8_t>(text[i + 1]) < 0xa0) {
      absl::StrAppendFormat(&text_, "\\u%04x", static_cast<uint8_t>(text[++i]));
    } else {
      text_ += text[i];
    }
  }
  text_ += '"';
  return *this;
}

JsonWriter& JsonWriter::Int(int64_t value) { return WriteNumber(*this, value); }
JsonWriter& JsonWriter::Uint(uint64_t value) { return WriteNumber(*this, value); }
JsonWriter& JsonWriter::Float(float value) { return WriteNumber(*this, value); }
JsonWriter& JsonWriter::Double(double value) { return WriteNumber(*this, value); }

}  // namespace onnxd
