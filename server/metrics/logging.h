#pragma once

#include <string>

namespace onnxd {

// Sends spdlog's default logger to standard error, one line a message. `level` is one of spdlog's
// names. Messages are made printable, so users' text cannot forge a line.
void SetUpLogging(const std::string& level, bool json);

}  // namespace onnxd
