// Cuts a template into lexemes, and trims white space as Jinja does with trim_blocks and
// lstrip_blocks.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace onnxd::jinja {

struct Lexeme {
  // The symbols include the delimiters {{, }}, {% and %}.
  enum class Kind : uint8_t { kEnd, kText, kSymbol, kName, kString, kInteger, kFloat };

  Kind kind = Kind::kEnd;
  int line = 0;
  // A string's content has no escapes left, and a number no underscores.
  std::string text;
};

// The last lexeme is kEnd. Comments leave none.
absl::StatusOr<std::vector<Lexeme>> Lex(std::string_view source);

}  // namespace onnxd::jinja
