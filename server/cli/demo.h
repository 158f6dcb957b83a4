// The demo model, which is embedded in the binary.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/api/snippets.h"

namespace onnxd {

inline constexpr std::string_view kDemoName = "digits";

// A path from which the model can be read for as long as this process lives. No file is written to
// disk.
absl::StatusOr<std::string> DemoModelPath();

// A shell command that asks the REST server to read a handwritten seven.
std::string DemoCommand(const Endpoint& endpoint);

}  // namespace onnxd
