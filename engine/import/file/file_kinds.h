// Recognizes the files that users upload by mistake in place of a model or its weights.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace onnxd {

struct FileKind {
  std::string_view code;
  // Completes "the file is ...".
  std::string_view name;
  std::string_view advice;
  // True for a kind that a failed download or an unextracted archive can leave in place of any
  // file. Its signature is long enough not to occur in weights by chance.
  bool is_wrapper = false;
};

// How many leading bytes identify a file's kind.
inline constexpr size_t kFileHeadBytes = 4096;

std::optional<FileKind> RecognizeFile(std::string_view head);

}  // namespace onnxd
