#include "server/metrics/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_replace.h"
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

void SetUpLogging(const LogOptions& options) {
  const bool json = options.format == LogFormat::kJson;
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<SafeMessage>('*', json).set_pattern(
      json ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","message":"%*"})"
           : "%Y-%m-%dT%T.%eZ %^%-7l%$ %*");
  const auto logger = std::make_shared<spdlog::logger>("onnxd", StandardErrorSink());
  logger->set_formatter(std::move(formatter));
  logger->set_level(LevelOf(options));
  spdlog::set_default_logger(logger);

  static auto* const library_log = new LibraryLog;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(library_log);
}

void FlushLog() { spdlog::default_logger_raw()->flush(); }

}  // namespace onnxd
