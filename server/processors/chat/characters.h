#pragma once

#include "server/processors/text/base/unicode.h"

namespace onnxd::jinja {

// Python's str.isspace().
inline bool IsSpace(char32_t c) { return tokenizing::IsWhitespace(c) || (c >= 0x1C && c <= 0x1F); }

}  // namespace onnxd::jinja
