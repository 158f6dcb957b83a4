#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace onnxd {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError, kOff };
enum class LogFormat : uint8_t { kText, kJson };

struct LogOptions {
  LogLevel level = LogLevel::kInfo;
  LogFormat format = LogFormat::kText;
  // Triton's setting. Above 0 it means kDebug, whatever `level` is.
  int verbosity = 0;
  // Triton's switches, each for the messages of one level.
  bool info = true;
  bool warnings = true;
  bool errors = true;
  // If set, the log is appended to this file instead of standard error.
  std::string file;
};

// Sends spdlog's default logger to standard error, one line a message. Messages are made printable,
// so users' text cannot forge a line. Logging never waits for the reader of a pipe. It may start a
// thread.
absl::Status SetUpLogging(const LogOptions& options);

// Call it before the process ends. It waits only briefly for a stalled reader.
void FlushLog();

}  // namespace onnxd
