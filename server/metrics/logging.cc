#include "server/metrics/logging.h"

#include <fcntl.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/dist_sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/metrics/pipe_sink.h"

#include <array>

namespace onnxd {
namespace {

class SafeMessage final : public spdlog::custom_flag_formatter {
 public:
  explicit SafeMessage(bool json) : json_(json) {}

  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    std::string text = Printable({message.payload.data(), message.payload.size()});
    if (json_) absl::StrReplaceAll({{"\\", "\\\\"}, {"\"", "\\\""}}, &text);
    out.append(text.data(), text.data() + text.size());
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<SafeMessage>(json_);
  }

 private:
  bool json_;
};

// gRPC and protobuf log through Abseil.
class LibraryLog final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    const bool serious = entry.log_severity() >= absl::LogSeverity::kError;
    spdlog::log(serious ? spdlog::level::warn : spdlog::level::debug, entry.text_message());
  }
};

// Drops the messages of the levels that are switched off.
class LevelFilter final : public spdlog::sinks::dist_sink_st {
 public:
  LevelFilter(spdlog::sink_ptr sink, LogOptions options)
      : dist_sink({std::move(sink)}), options_(std::move(options)) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    using namespace spdlog::level;
    const bool off = (message.level == info && !options_.info) ||
                     (message.level == warn && !options_.warnings) ||
                     (message.level == err && !options_.errors);
    if (!off) dist_sink::sink_it_(message);
  }

  const LogOptions options_;
};

// What libraries and a crash write to standard error then goes to the file too.
absl::Status RedirectStandardError(const std::string& path) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (file < 0) return absl::ErrnoToStatus(errno, "--log-file " + Printable(path));
  dup2(file, STDERR_FILENO);
  close(file);
  return absl::OkStatus();
}

// A file has no reader that can stall, so its lines are written at once, and survive a crash.
spdlog::sink_ptr StandardErrorSink() {
  struct stat target{};
  if (fstat(STDERR_FILENO, &target) == 0 && S_ISREG(target.st_mode)) {
    return std::make_shared<spdlog::sinks::stderr_sink_mt>();
  }
  return NewPipeSink(STDERR_FILENO);
}

spdlog::level::level_enum LevelOf(const LogOptions& options) {
  using namespace spdlog::level;
  constexpr std::array kLevels = {debug, info, warn, err, off};
  return options.verbosity > 0 ? debug : kLevels[static_cast<size_t>(options.level)];
}

}  // namespace

absl::Status SetUpLogging(const LogOptions& options) {
  if (!options.file.empty()) RETURN_IF_ERROR(RedirectStandardError(options.file));
  const bool json = options.format == LogFormat::kJson;
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<SafeMessage>('*', json).set_pattern(
      json ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","message":"%*"})"
           : "%Y-%m-%dT%T.%eZ %^%-7l%$ %*");
  const auto logger = std::make_shared<spdlog::logger>(
      "onnxd", std::make_shared<LevelFilter>(StandardErrorSink(), options));
  logger->set_formatter(std::move(formatter));
  logger->set_level(LevelOf(options));
  spdlog::set_default_logger(logger);

  static auto* const library_log = new LibraryLog;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(library_log);
  return absl::OkStatus();
}

void FlushLog() { spdlog::default_logger_raw()->flush(); }

}  // namespace onnxd
