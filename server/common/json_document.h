// The streaming parser under the JSON readers. It is slow to compile: prefer json_reader.h.
#pragma once

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string_view>
#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_reader.h"

namespace onnxd {

static_assert(kJsonPadding >= simdjson::SIMDJSON_PADDING);

using JsonScalar = std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string_view>;

// One text, and the parser that walks it.
class JsonDocument {
 public:
  absl::Status Open(std::string_view text) {
    text_ = text;
    thread_local simdjson::ondemand::parser reused;
    simdjson::ondemand::parser* parser = &reused;
    if (text.size() > kReusedParserText) {
      ASSIGN_OR_RETURN(memory_, Reservation::Make(kJsonParserBytes * std::ssize(text)));
      parser = &own_parser_.emplace();
    }
    const auto error =
        parser->iterate(text.data(), text.size(), text.size() + kJsonPadding).get(document_);
    return error ? Invalid("malformed JSON: %s", Reason(error)) : absl::OkStatus();
  }

  simdjson::ondemand::document& root() { return document_; }

  absl::Status Check(simdjson::error_code error) {
    if (!error) [[likely]] {
      return absl::OkStatus();
    }
    const char* at = nullptr;
    const bool located = !document_.current_location().get(at) && at >= text_.data() &&
                         error != simdjson::INCOMPLETE_ARRAY_OR_OBJECT;
    return Malformed(located ? at : text_.data() + text_.size(), Reason(error));
  }

  absl::Status CheckEnd() {
    return Check(document_.at_end() ? simdjson::SUCCESS : simdjson::TRAILING_CONTENT);
  }

  // For a value, or for a document that is one scalar.
  template <typename Value>
  absl::Status ReadScalar(Value& value, std::string_view token, JsonScalar& out) {
    const char first = token.empty() ? ' ' : token.front();
    if (first == '"') return Check(value.get_string().get(out.emplace<std::string_view>()));
    if (first == '-' || absl::ascii_isdigit(first)) {
      simdjson::ondemand::number number;
      if (!value.get_number().get(number)) {
        if (number.is_int64()) {
          out = number.get_int64();
        } else if (number.is_uint64()) {
          out = number.get_uint64();
        } else {
          out = number.get_double();
        }
        return absl::OkStatus();
      }
      // An integer of more than 64 bits is still a fine float.
      if (!value.get_double().get(out.emplace<double>())) return absl::OkStatus();
    }
    return ReadWord(absl::StripTrailingAsciiWhitespace(token), out);
  }

 private:
  static constexpr size_t kReusedParserText = 256 << 10;

  static std::string_view Reason(simdjson::error_code error) {
    switch (error) {
      case simdjson::EMPTY:
        return "it is empty";
      case simdjson::UTF8_ERROR:
        return "it is not UTF-8";
      case simdjson::UNCLOSED_STRING:
        return "a string has no closing quote";
      case simdjson::UNESCAPED_CHARS:
        return "a string holds a control character, or the text is UTF-16 or binary";
      case simdjson::STRING_ERROR:
        return "a string holds a wrong escape";
      case simdjson::INCOMPLETE_ARRAY_OR_OBJECT:
        return "it does not end with the bracket that it starts with";
      case simdjson::TRAILING_CONTENT:
        return "more follows after its end";
      default:
        return "a comma, colon, quote or bracket is missing or misplaced";
    }
  }

  absl::Status Malformed(const char* at, std::string_view reason) const {
    constexpr size_t kContext = 16;
    const size_t offset = std::min<size_t>(at - text_.data(), text_.size());
    return Invalid("malformed JSON near %s: %s",
                   Quoted(text_.substr(offset - std::min(offset, kContext), 2 * kContext)), reason);
  }

  absl::Status ReadWord(std::string_view word, JsonScalar& out) const {
    if (word == "true" || word == "false") {
      out = word == "true";
    } else if (word == "null") {
      out = nullptr;
    } else if (word == "NaN") {
      out = std::numeric_limits<double>::quiet_NaN();
    } else if (word == "Infinity" || word == "-Infinity") {
      out = (word.front() == '-' ? -1 : 1) * std::numeric_limits<double>::infinity();
    } else {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a position, not a string.
      return Malformed(word.data(),
                       absl::StrCat("expected a value, but got ", Quoted(word.substr(0, 40))));
    }
    return absl::OkStatus();
  }

  std::string_view text_;
  Reservation memory_;
  std::optional<simdjson::ondemand::parser> own_parser_;
  simdjson::ondemand::document document_;
};

inline absl::Status JsonTooDeep() {
  return Invalid("the JSON is nested more than %d deep", kMaxJsonDepth);
}

// The text without a byte-order mark, or white space at its ends.
inline std::string_view TrimmedJson(std::string_view text) {
  return absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

// False for a value that the type cannot hold.
template <typename T>
bool StoreInteger(const JsonScalar& scalar, T& out) {
  const auto store = [&](auto value) {
    out = static_cast<T>(value);
    return std::in_range<T>(value);
  };
  if (const auto* value = std::get_if<int64_t>(&scalar)) return store(*value);
  if (const auto* value = std::get_if<uint64_t>(&scalar)) return store(*value);
  const auto* value = std::get_if<double>(&scalar);
  return value != nullptr && std::abs(*value) <= 0x1p53 && std::trunc(*value) == *value &&
         store(static_cast<int64_t>(*value));
}

}  // namespace onnxd
