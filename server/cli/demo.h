// The demo model, which is part of the program.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace onnxd {

inline constexpr std::string_view kDemoName = "digits";

// A path that reads as the model for as long as this process lives. Nothing is written to disk.
absl::StatusOr<std::string> DemoModelPath();

// A shell command that asks the REST server at `url` to read a handwritten seven.
std::string DemoCommand(std::string_view url);

}  // namespace onnxd
