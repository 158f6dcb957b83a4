#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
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

// What Triton's LogSettings call shows and changes.
struct LogSettings {
  bool info = true;
  bool warnings = true;
  bool errors = true;
  // Above 0, debug messages are logged.
  uint32_t verbosity = 0;
  // "json", or one of Triton's two names for text.
  std::string format = "default";
  // Changing it has no effect.
  std::string file;
};

// These three are thread-safe. `change` may log.
LogSettings CurrentLogSettings();
LogFormat CurrentLogFormat();
void UpdateLogSettings(absl::FunctionRef<void(LogSettings&)> change);

// Starts a thread for the lines of LogAccess, unless the log has one. Call it after SetUpLogging.
void SetUpAccessLog();
// Logs a line whatever the level, and never waits, even for a file. Each of the escaped `fields` is
// ` key=value` for text, and `,"key":value` for JSON.
void LogAccess(LogFormat format, std::string_view fields);

// Call it before the process ends. It waits only briefly for a stalled reader.
void FlushLog();

}  // namespace onnxd
