// What the flags and the environment say about the access log and traces.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/sources/url.h"

namespace onnxd {

// Triton's trace settings, for the server or one model. What is nullopt is inherited.
struct TraceSettings {
  // `key` is "level", "rate" or "count", and `values` has one value, or any number of levels. No
  // value clears the setting.
  absl::Status Set(std::string_view key, const std::vector<std::string>& values);

  std::optional<bool> on;
  // One in this many calls without a traceparent is traced. 0 is none.
  std::optional<int64_t> rate;
  // How many more of those are traced. -1 is unlimited.
  std::optional<int64_t> count;
};

// As the flags give them.
struct TelemetryOptions {
  // Takes a value of --trace-config.
  absl::Status SetTraceConfig(std::string_view setting);

  bool access_log = false;
  bool opentelemetry_mode = false;
  TraceSettings trace;
  // The settings of "opentelemetry,": url, bsp_* and, in its own map, each resource.
  std::map<std::string, std::string> exporter;
  std::map<std::string, std::string> resource;
};

struct ExportOptions {
  Url url;
  // Lines that end in CRLF.
  std::string headers;
  // If set, the authorities that may sign the collector's certificate.
  std::string certificate_file;
  std::map<std::string, std::string> resource;
  std::chrono::milliseconds timeout{10'000};
  std::chrono::milliseconds delay{5000};
  int64_t max_queued_spans = 2048;
  int64_t max_batch_spans = 512;
};

// OpenTelemetry's sampler, which decides where no rate is set.
struct SamplerOptions {
  bool follows_parent = true;
  std::optional<double> ratio;
};

// The flags, and then the OTEL_* variables. nullopt if nothing is to be exported. A variable that
// cannot be used gets a warning in the log, as OpenTelemetry asks; a flag is an error.
absl::StatusOr<std::optional<ExportOptions>> FindExportOptions(const TelemetryOptions& options);
SamplerOptions FindSampler(const TelemetryOptions& options);

}  // namespace onnxd
