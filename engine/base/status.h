// Errors are values. The code that detects an error says what was expected and what it got; its
// callers add the location.
#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

namespace onnxd {

// The model or the request breaks a rule.
template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// The model or the request is valid, but asks for something that onnxd does not do.
template <typename... Args>
absl::Status Unsupported(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::UnimplementedError(absl::StrFormat(format, args...));
}

// Keeps the code and puts "<place>: " before the message. OK stays OK.
absl::Status At(std::string_view place, const absl::Status& status);

}  // namespace onnxd

#define RETURN_IF_ERROR(expression)                                     \
  do {                                                                  \
    if (absl::Status onnxd_status = (expression); !onnxd_status.ok()) { \
      return onnxd_status;                                              \
    }                                                                   \
  } while (false)

#define ONNXD_JOIN_TOKENS(a, b) a##b
#define ONNXD_JOIN(a, b) ONNXD_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ONNXD_ASSIGN_OR_RETURN(result, target, ...)    \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) \
  ONNXD_ASSIGN_OR_RETURN(ONNXD_JOIN(onnxd_result_, __LINE__), target, __VA_ARGS__)
