// Marks the refusal of a prompt that is too long, which OpenAI's clients know by a code.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace onnxd {

inline constexpr std::string_view kContextErrorMark = "onnxd/context-length";

inline absl::Status AsContextError(absl::Status status) {
  status.SetPayload(kContextErrorMark, absl::Cord());
  return status;
}

inline bool IsContextError(const absl::Status& status) {
  return status.GetPayload(kContextErrorMark).has_value();
}

}  // namespace onnxd
