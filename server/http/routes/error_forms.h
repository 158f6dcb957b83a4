// The JSON in which each family of clients expects an error.
#pragma once

#include <cstdint>

#include "server/http/transport/message.h"

namespace onnxd {

enum class ErrorForm : uint8_t {
  kPlain,   // {"error": text}
  kTei,     // {"error": text, "error_type": kind}
  kOpenAi,  // {"error": {"message", "type", "param", "code"}}
};

// Rewrites the body of a response from ErrorResponse, and leaves any other as it is.
HttpResponse InForm(ErrorForm form, HttpResponse response);

}  // namespace onnxd
