// The regular expressions in tokenizer.json are written for Oniguruma, and onnxd runs PCRE2.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace onnxd::tokenizing {

struct TranslatedRegex {
  // For the options UTF, UCP, MULTILINE and ALT_EXTENDED_CLASS.
  std::string pattern;
  // The largest N in any {N} or {N,M}.
  size_t longest_repeat = 0;
};

// Rewrites what the two read differently. What has no equivalent, or no bound on the cost of one
// step, is UNIMPLEMENTED. `is_script` tells whether the name in \p{...} is that of a script.
absl::StatusOr<TranslatedRegex> TranslateRegex(std::string_view source,
                                               absl::FunctionRef<bool(std::string_view)> is_script);

}  // namespace onnxd::tokenizing
