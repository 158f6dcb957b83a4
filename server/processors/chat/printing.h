// Writes values as Python does.
#pragma once

#include <optional>
#include <string_view>

#include "server/processors/chat/runtime.h"

namespace onnxd::jinja {

// Python's str().
void Print(const Value& value, TextBuilder& out);
Text ToText(Runtime& runtime, const Value& value);

// The arguments of Python's json.dumps().
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  // With nullopt, all is on one line.
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

void PrintJson(const Value& value, const JsonStyle& style, TextBuilder& out);

}  // namespace onnxd::jinja
