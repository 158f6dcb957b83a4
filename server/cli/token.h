#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace onnxd {

// The token in `file` or, with no file, in the environment variable. Empty if neither is set. A
// token that is set but empty is an error, since it would leave a server open.
absl::StatusOr<std::string> ReadToken(const std::string& file, const char* variable);

}  // namespace onnxd
