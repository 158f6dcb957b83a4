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
// so users' text cannot forge a line.
void SetUpLogging(const LogOptions& options);

}  // namespace onnxd
