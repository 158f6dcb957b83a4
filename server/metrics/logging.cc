#include "server/metrics/logging.h"

#include <fcntl.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/dist_sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/metrics/pipe_sink.h"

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

struct LogState {
  absl::Mutex mutex;
  LogSettings settings ABSL_GUARDED_BY(mutex);
  // Copies of the settings, for the logging threads. Bit N is spdlog's level N.
  std::atomic<uint32_t> levels = 0;
  std::atomic<LogFormat> format = LogFormat::kText;
  // Null until it is needed, if the log is a file.
  spdlog::sink_ptr queued_sink;
};

LogState& State() {
  static auto* const state = new LogState;
  return *state;
}

// The logger names of access lines, which come in their format already.
constexpr std::string_view kTextAccess = "access";
constexpr std::string_view kJsonAccess = "json access";

class LineFormatter final : public spdlog::formatter {
 public:
  LineFormatter() {
    text_.add_flag<SafeMessage>('*', false).set_pattern("%Y-%m-%dT%T.%eZ %^%-7l%$ %*");
    json_.add_flag<SafeMessage>('*', true).set_pattern(
        R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","message":"%*"})");
    json_access_.set_pattern(R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","message":"access"%v})");
  }

  void format(const spdlog::details::log_msg& message, spdlog::memory_buf_t& out) override {
    const std::string_view logger(message.logger_name.data(), message.logger_name.size());
    const bool is_text = logger == kTextAccess || State().format == LogFormat::kText;
    (logger == kJsonAccess ? json_access_ : is_text ? text_ : json_).format(message, out);
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<LineFormatter>(); }

 private:
  spdlog::pattern_formatter text_{spdlog::pattern_time_type::utc};
  spdlog::pattern_formatter json_{spdlog::pattern_time_type::utc};
  spdlog::pattern_formatter json_access_{spdlog::pattern_time_type::utc};
};

// Drops the messages of the levels that are switched off.
class LevelFilter final : public spdlog::sinks::dist_sink_st {
 public:
  explicit LevelFilter(spdlog::sink_ptr sink) : dist_sink({std::move(sink)}) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    if ((State().levels >> message.level & 1) != 0) dist_sink::sink_it_(message);
  }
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
  return State().queued_sink = NewPipeSink(STDERR_FILENO);
}

LogSettings SettingsOf(const LogOptions& options) {
  const LogLevel least = options.verbosity > 0 ? LogLevel::kDebug : options.level;
  return {.info = options.info && least <= LogLevel::kInfo,
          .warnings = options.warnings && least <= LogLevel::kWarning,
          .errors = options.errors && least <= LogLevel::kError,
          .verbosity = least == LogLevel::kDebug ? std::max<uint32_t>(options.verbosity, 1) : 0,
          .format = options.format == LogFormat::kJson ? "json" : "default",
          .file = options.file};
}

}  // namespace

absl::Status SetUpLogging(const LogOptions& options) {
  if (!options.file.empty()) RETURN_IF_ERROR(RedirectStandardError(options.file));
  const auto logger =
      std::make_shared<spdlog::logger>("onnxd", std::make_shared<LevelFilter>(StandardErrorSink()));
  logger->set_formatter(std::make_unique<LineFormatter>());
  spdlog::set_default_logger(logger);
  UpdateLogSettings([&](LogSettings& settings) { settings = SettingsOf(options); });

  static auto* const library_log = new LibraryLog;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(library_log);
  return absl::OkStatus();
}

LogSettings CurrentLogSettings() {
  LogState& state = State();
  const absl::MutexLock lock(state.mutex);
  return state.settings;
}

LogFormat CurrentLogFormat() { return State().format; }

void UpdateLogSettings(absl::FunctionRef<void(LogSettings&)> change) {
  using namespace spdlog::level;
  LogState& state = State();
  const absl::MutexLock lock(state.mutex);
  change(state.settings);
  const LogSettings& now = state.settings;
  const auto bit = [](bool on, level_enum level) { return on ? 1U << level : 0; };
  state.levels = bit(true, debug) | bit(now.info, info) | bit(now.warnings, warn) |
                 bit(now.errors, err) | bit(true, critical);
  state.format = now.format == "json" ? LogFormat::kJson : LogFormat::kText;
  spdlog::default_logger_raw()->set_level(now.verbosity > 0 ? debug : info);
}

void SetUpAccessLog() {
  spdlog::sink_ptr& sink = State().queued_sink;
  if (sink != nullptr) return;
  sink = NewPipeSink(STDERR_FILENO);
  sink->set_formatter(std::make_unique<LineFormatter>());
}

void LogAccess(LogFormat format, std::string_view fields) {
  const bool json = format == LogFormat::kJson;
  const std::string line = absl::StrCat(json ? "" : "access:", fields);
  State().queued_sink->log({json ? kJsonAccess : kTextAccess, spdlog::level::info, line});
}

void FlushLog() {
  const spdlog::sink_ptr& queued = State().queued_sink;
  queued != nullptr ? queued->flush() : spdlog::default_logger_raw()->flush();
}

}  // namespace onnxd
