// The task files that `upload` and `pull` move with a graph, apart from onnxd.json.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

namespace onnxd {

inline constexpr std::string_view kModulesFile = "modules.json";
inline constexpr std::string_view kTokenizerFile = "tokenizer.json";
inline constexpr std::string_view kGenerationConfigFile = "generation_config.json";

// The files of the network, its tokenizer, its processor and its generation, of those that
// `exists`.
std::vector<std::string> NetworkFileNames(absl::FunctionRef<bool(std::string_view)> exists);

// The files of sentence-transformers, of those that `exists`. `modules` is the text of
// modules.json, which names more of them. It may be empty or malformed.
std::vector<std::string> SentenceFileNames(std::string modules,
                                           absl::FunctionRef<bool(std::string_view)> exists);

}  // namespace onnxd
