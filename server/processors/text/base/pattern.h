// A string or a regular expression to search text for.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/processors/text/base/work_budget.h"

namespace onnxd::tokenizing {

// Immutable and thread-safe. Copies share the compiled form.
class Pattern {
 public:
  // From the "pattern" of a Split or Replace. Every step of its searches counts against the budget.
  static absl::StatusOr<Pattern> Read(const JsonValue& component);
  // `text` must not be empty.
  static Pattern Literal(std::string text);
  // One of our own expressions, in PCRE2's syntax. It must search in linear time.
  static absl::StatusOr<Pattern> BuiltIn(std::string_view regex);

  // Reports the matches from left to right. Empty text has none.
  void ForEachMatch(std::string_view text, WorkBudget& budget,
                    absl::FunctionRef<void(size_t begin, size_t end)> found) const;

 private:
  class Regex;

  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

// What \w means to Whitespace and to added tokens, for use between brackets.
inline constexpr std::string_view kWordCharacters =
    R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control})";

}  // namespace onnxd::tokenizing
