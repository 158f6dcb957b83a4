#pragma once

#include <string_view>

namespace onnxd::fuzz {

// The model fuzzer's input is a model file. Initializers with this doc_string are taken out of it,
// and become the request's inputs.
inline constexpr std::string_view kFed = "fed";

}  // namespace onnxd::fuzz
