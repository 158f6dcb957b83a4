#include "server/cli/token.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "server/store/files.h"

namespace onnxd {

absl::StatusOr<std::string> ReadToken(const std::string& file, const char* variable) {
  const char* given = std::getenv(variable);
  if (file.empty() && given == nullptr) return std::string();
  ASSIGN_OR_RETURN(std::string token, file.empty() ? std::string(given) : ReadTextFile(file));
  absl::StripAsciiWhitespace(&token);
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isprint)) {
    return Invalid("%s: expected a token, one line of printable ASCII",
                   file.empty() ? variable : file);
  }
  return token;
}

}  // namespace onnxd
