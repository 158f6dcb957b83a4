#include "server/api/settings_calls.h"

#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/audit.h"
#include "server/metrics/logging.h"
#include "server/telemetry/telemetry.h"

namespace onnxd {
namespace {

template <typename T>
absl::Status Read(const LogSettingValue& value, std::string_view expected, T& out) {
  if (!std::holds_alternative<T>(value)) return Invalid("expected %s", expected);
  out = std::get<T>(value);
  return absl::OkStatus();
}

absl::Status Set(std::string_view key, const LogSettingValue& value, LogSettings& settings) {
  constexpr std::string_view kBool = "true or false";
  if (key == "log_info") return Read(value, kBool, settings.info);
  if (key == "log_warning") return Read(value, kBool, settings.warnings);
  if (key == "log_error") return Read(value, kBool, settings.errors);
  if (key == "log_verbose_level") return Read(value, "an integer of 0 or more", settings.verbosity);
  if (key == "log_file") {
    return value == LogSettingValue(settings.file) ? absl::OkStatus()
                                                   : Invalid("a call cannot change it");
  }
  if (key != "log_format") return Invalid("there is no such setting");
  constexpr std::string_view kFormats = "default, ISO8601 or json";
  std::string& format = settings.format;
  RETURN_IF_ERROR(Read(value, kFormats, format));
  if (format == "default" || format == "ISO8601" || format == "json") return absl::OkStatus();
  return Invalid("expected %s, but got %s", kFormats, Quoted(format));
}

absl::Status ChangeLog(const Caller& caller, const LogSettingValues& changes) {
  absl::Status status;
  UpdateLogSettings([&](LogSettings& settings) {
    LogSettings changed = settings;
    for (const auto& [key, value] : changes) {
      status.Update(At("log setting " + Quoted(key), Set(key, value, changed)));
    }
    // Before the change, so that turning the log off is itself logged.
    const std::string details =
        absl::StrFormat("info=%v warning=%v error=%v verbose=%d", changed.info, changed.warnings,
                        changed.errors, changed.verbosity);
    WriteAuditLog(caller, {.action = "log-settings", .details = details}, status);
    if (status.ok()) settings = changed;
  });
  return status;
}

}  // namespace

absl::StatusOr<TraceSettingTexts> CallTraceSettings(Api& api, const Caller& caller,
                                                    const std::string& model,
                                                    const TraceSettingTexts& changes) {
  if (!changes.empty()) RETURN_IF_ERROR(api.Authorize(caller, Privilege::kAdmin));
  if (!model.empty()) {
    absl::Status found = api.Find(model, "").status();
    if (absl::IsNotFound(found)) return found;
  }
  TraceSampler& sampler = api.telemetry().sampler();
  if (changes.empty()) return sampler.Settings(model);
  const absl::Status status = sampler.Change(model, changes);
  WriteAuditLog(caller, {.action = "trace-settings", .model = model}, status);
  RETURN_IF_ERROR(status);
  if (api.telemetry().exporter() == nullptr) {
    spdlog::warn("trace settings have no effect: no OpenTelemetry collector is in use");
  }
  return sampler.Settings(model);
}

absl::StatusOr<LogSettingValues> CallLogSettings(Api& api, const Caller& caller,
                                                 const LogSettingValues& changes) {
  if (!changes.empty()) {
    RETURN_IF_ERROR(api.Authorize(caller, Privilege::kAdmin));
    RETURN_IF_ERROR(ChangeLog(caller, changes));
  }
  const LogSettings now = CurrentLogSettings();
  return LogSettingValues{{"log_info", now.info},     {"log_warning", now.warnings},
                          {"log_error", now.errors},  {"log_verbose_level", now.verbosity},
                          {"log_format", now.format}, {"log_file", Printable(now.file)}};
}

}  // namespace onnxd
