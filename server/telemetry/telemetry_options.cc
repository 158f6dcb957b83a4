#include "server/telemetry/telemetry_options.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/network_settings.h"

namespace onnxd {
namespace {

using Pair = std::pair<std::string, std::string>;
using std::chrono::milliseconds;

constexpr std::string_view kDefaultEndpoint = "http://localhost:4318/v1/traces";
// Of a queue's length, or of a time in milliseconds.
constexpr int64_t kMaxNumber = 100'000'000;

Pair SplitAtEquals(std::string_view text) { return absl::StrSplit(text, absl::MaxSplits('=', 1)); }

std::optional<int64_t> PositiveNumber(std::string_view text) {
  int64_t number = 0;
  if (!absl::SimpleAtoi(text, &number) || number < 1 || number > kMaxNumber) return {};
  return number;
}

absl::StatusOr<bool> ReadLevels(const std::vector<std::string>& levels) {
  bool on = false;
  for (const std::string& level : levels) {
    if (absl::EqualsIgnoreCase(level, "OFF")) continue;
    if (!absl::EqualsIgnoreCase(level, "TIMESTAMPS")) {
      return Invalid("expected the level OFF or TIMESTAMPS, but got %s; spans hold no tensors",
                     Quoted(level));
    }
    on = true;
  }
  return on;
}

// The name of the exporter's variable for traces if that is set, and else of that for all signals.
std::string OtlpVariable(std::string_view suffix) {
  const std::string specific = absl::StrCat("OTEL_EXPORTER_OTLP_TRACES_", suffix);
  return EnvironmentValue(specific).empty() ? absl::StrCat("OTEL_EXPORTER_OTLP_", suffix)
                                            : specific;
}

// "KEY=VALUE,KEY=VALUE", percent-encoded. Warnings do not quote it, since it may hold a password.
std::vector<Pair> ReadPairs(const std::string& variable) {
  std::vector<Pair> pairs;
  const std::string text = EnvironmentValue(variable);
  for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const auto [key, value] = SplitAtEquals(item);
    const std::string_view name = absl::StripAsciiWhitespace(key);
    if (name.empty() || !absl::StrContains(item, '=')) {
      spdlog::warn("{}: ignoring an entry that is not KEY=VALUE", variable);
      continue;
    }
    pairs.emplace_back(name, PercentDecode(absl::StripAsciiWhitespace(value)));
  }
  return pairs;
}

std::string ReadHeaders() {
  const std::string variable = OtlpVariable("HEADERS");
  const auto breaks_name = [](char each) { return !absl::ascii_isgraph(each) || each == ':'; };
  std::string lines;
  for (const auto& [name, value] : ReadPairs(variable)) {
    if (std::ranges::any_of(name, breaks_name) || Printable(value) != value) {
      spdlog::warn("{}: ignoring an entry that is not a valid HTTP header", variable);
    } else {
      absl::StrAppend(&lines, name, ": ", value, "\r\n");
    }
  }
  return lines;
}

int64_t ReadNumber(const std::string& variable, int64_t fallback) {
  const std::string text = EnvironmentValue(variable);
  if (!text.empty() && !PositiveNumber(text)) {
    spdlog::warn("ignoring {}: expected a positive number, but got {}", variable, Quoted(text));
  }
  return PositiveNumber(text).value_or(fallback);
}

absl::StatusOr<Url> ParseEndpoint(const std::string& text) {
  // Triton's documentation leaves the scheme out.
  ASSIGN_OR_RETURN(Url url, Url::Parse(absl::StrContains(text, "://") ? text : "http://" + text));
  if (url.scheme != "http" && url.scheme != "https") return Invalid("expected an HTTP(S) URL");
  return url;
}

std::optional<Url> EndpointFromEnvironment(bool or_default) {
  const std::string variable = OtlpVariable("ENDPOINT");
  std::string text = EnvironmentValue(variable);
  if (text.empty() && !or_default) return {};
  if (const std::string protocol = OtlpVariable("PROTOCOL"); EnvironmentValue(protocol) == "grpc") {
    spdlog::warn("no spans are exported: {} is grpc, but onnxd sends http/protobuf", protocol);
    return {};
  }
  if (text.empty()) {
    text = kDefaultEndpoint;
  } else if (!absl::StrContains(variable, "TRACES")) {
    text = absl::StrCat(absl::StripSuffix(text, "/"), "/v1/traces");
  }
  absl::StatusOr<Url> url = ParseEndpoint(text);
  if (url.ok()) return *std::move(url);
  spdlog::warn("no spans are exported: {}: {}", variable, url.status().message());
  return {};
}

}  // namespace

absl::Status TraceSettings::Set(std::string_view key, const std::vector<std::string>& values) {
  if (key == "level") {
    ASSIGN_OR_RETURN(const bool any, ReadLevels(values));
    on = values.empty() ? std::nullopt : std::optional(any);
    return absl::OkStatus();
  }
  if (key == "file" || key == "log-frequency") {
    return Invalid("no trace file is written; spans go to an OpenTelemetry collector");
  }
  if (key != "rate" && key != "count") return Invalid("there is no such setting");
  const int64_t least = key == "rate" ? 0 : -1;
  int64_t number = 0;
  if (values.size() > 1) return Invalid("expected one value, but got %d", values.size());
  if (!values.empty() && (!absl::SimpleAtoi(values[0], &number) || number < least)) {
    return Invalid("expected an integer of %d or more, but got %s", least, Quoted(values[0]));
  }
  (key == "rate" ? rate : count) = values.empty() ? std::nullopt : std::optional(number);
  return absl::OkStatus();
}

absl::Status TelemetryOptions::SetTraceConfig(std::string_view setting) {
  const bool for_exporter = absl::ConsumePrefix(&setting, "opentelemetry,");
  const auto [key, value] = SplitAtEquals(setting);
  if (key.starts_with("triton,") || setting == "mode=triton") {
    return Invalid("the mode triton is not supported: use mode=opentelemetry, or --access-log");
  }
  if (!for_exporter && key == "mode") {
    opentelemetry_mode = value == "opentelemetry";
    if (opentelemetry_mode) return absl::OkStatus();
    return Invalid("expected the mode opentelemetry, but got %s", Quoted(value));
  }
  if (!for_exporter) {
    // A level adds to those before it.
    const bool was_on = trace.on.value_or(false);
    RETURN_IF_ERROR(At(Quoted(key), trace.Set(key, {value})));
    if (was_on) trace.on = true;
  } else if (key == "resource") {
    if (!absl::StrContains(value, '=')) return Invalid("expected resource=KEY=VALUE");
    const auto [name, text] = SplitAtEquals(value);
    resource[name] = text;
  } else if (key == "url") {
    RETURN_IF_ERROR(At(key, ParseEndpoint(value).status()));
    exporter[key] = value;
  } else if (key == "bsp_max_queue_size" || key == "bsp_schedule_delay" ||
             key == "bsp_max_export_batch_size") {
    if (!PositiveNumber(value)) {
      return Invalid("%s: expected a positive number, but got %s", key, Quoted(value));
    }
    exporter[key] = value;
  } else {
    return Invalid("opentelemetry has no setting %s", Quoted(key));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<ExportOptions>> FindExportOptions(const TelemetryOptions& options) {
  if (absl::EqualsIgnoreCase(EnvironmentValue("OTEL_SDK_DISABLED"), "true") ||
      EnvironmentValue("OTEL_TRACES_EXPORTER") == "none") {
    return std::nullopt;
  }
  std::optional<Url> url;
  if (options.exporter.contains("url")) {
    ASSIGN_OR_RETURN(url, ParseEndpoint(options.exporter.at("url")));
  } else {
    url = EndpointFromEnvironment(options.opentelemetry_mode);
  }
  if (!url) return std::nullopt;

  ExportOptions found{.url = *std::move(url),
                      .headers = ReadHeaders(),
                      .certificate_file = EnvironmentValue(OtlpVariable("CERTIFICATE"))};
  for (const auto& [key, value] : ReadPairs("OTEL_RESOURCE_ATTRIBUTES"))
    found.resource[key] = value;
  if (const std::string name = EnvironmentValue("OTEL_SERVICE_NAME"); !name.empty()) {
    found.resource["service.name"] = name;
  }
  for (const auto& [key, value] : options.resource) found.resource[key] = value;

  const auto number = [&](const std::string& key, int64_t fallback) {
    const auto flag = options.exporter.find(key);
    return flag != options.exporter.end()
               ? PositiveNumber(flag->second).value_or(fallback)
               : ReadNumber("OTEL_" + absl::AsciiStrToUpper(key), fallback);
  };
  found.timeout = milliseconds(std::min(ReadNumber(OtlpVariable("TIMEOUT"), found.timeout.count()),
                                        number("bsp_export_timeout", kMaxNumber)));
  found.delay = milliseconds(number("bsp_schedule_delay", found.delay.count()));
  found.max_queued_spans = number("bsp_max_queue_size", found.max_queued_spans);
  found.max_batch_spans =
      std::min(number("bsp_max_export_batch_size", found.max_batch_spans), found.max_queued_spans);
  return found;
}

SamplerOptions FindSampler(const TelemetryOptions& options) {
  const std::string text = absl::AsciiStrToLower(EnvironmentValue("OTEL_TRACES_SAMPLER"));
  std::string_view name = text;
  const bool follows_parent = absl::ConsumePrefix(&name, "parentbased_");
  if (name == "always_on") return {follows_parent, 1.0};
  if (name == "always_off") return {follows_parent, 0.0};
  if (name == "traceidratio") {
    const std::string argument = EnvironmentValue("OTEL_TRACES_SAMPLER_ARG");
    double ratio = 1;
    if (absl::SimpleAtod(argument, &ratio) && ratio >= 0 && ratio <= 1) {
      return {follows_parent, ratio};
    }
    spdlog::warn("OTEL_TRACES_SAMPLER_ARG is {}; using the ratio 1", Quoted(argument));
    return {follows_parent, 1.0};
  }
  if (!text.empty()) spdlog::warn("ignoring the unknown OTEL_TRACES_SAMPLER {}", Quoted(text));
  // Each convention keeps its default: Triton's flags have a rate, and OpenTelemetry takes all.
  if (options.opentelemetry_mode || options.exporter.contains("url")) return {};
  return {.ratio = 1.0};
}

}  // namespace onnxd
