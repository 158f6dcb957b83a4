#pragma once

#include <cstdint>

namespace onnxd {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError, kOff };
enum class LogFormat : uint8_t { kText, kJson };

struct LogOptions {
  LogLevel level = LogLevel::kInfo;
  LogFormat format = LogFormat::kText;
  // Triton's setting. Above 0 it means kDebug, whatever `level` is.
  int verbosity = 0;
};

// Sends spdlog's default logger to standard error, one line a message. Messages are made printable,
// so users' text cannot forge a line. Logging never waits for the reader of a pipe. It may start a
// thread.
void SetUpLogging(const LogOptions& options);

// Call it before the process ends. It waits only briefly for a stalled reader.
void FlushLog();

}  // namespace onnxd
