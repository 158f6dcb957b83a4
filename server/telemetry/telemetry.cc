#include "server/telemetry/telemetry.h"

#include <spdlog/spdlog.h>

#include "engine/base/status.h"
#include "server/metrics/logging.h"
#include "server/telemetry/access_log.h"
#include "server/telemetry/otlp_messages.h"

namespace onnxd {

absl::StatusOr<std::shared_ptr<Telemetry>> Telemetry::Start(
    const TelemetryOptions& options, const std::map<std::string, std::string>& resource) {
  ASSIGN_OR_RETURN(std::optional<ExportOptions> exporting, FindExportOptions(options));
  if (options.access_log) SetUpAccessLog();
  TraceSettings settings = options.trace;
  if (!exporting) {
    if (settings.on.value_or(false)) {
      spdlog::warn("the trace level has no effect: no OpenTelemetry collector is in use");
    }
    return std::make_shared<Telemetry>(options.access_log, nullptr, settings);
  }
  if (!settings.on) settings.on = true;
  exporting->resource.insert(resource.begin(), resource.end());
  spdlog::info("exporting spans to {}", exporting->url.Origin());
  return std::make_shared<Telemetry>(options.access_log, SpanExporter::Start(*std::move(exporting)),
                                     settings, FindSampler(options));
}

Telemetry::Telemetry(bool access_log, std::shared_ptr<SpanExporter> exporter,
                     const TraceSettings& settings, SamplerOptions sampler)
    : access_log_(access_log), exporter_(std::move(exporter)), sampler_(settings, sampler) {}

Telemetry::~Telemetry() {
  if (exporter_ != nullptr) exporter_->Stop();
}

bool Telemetry::Samples(std::string_view model, const TraceContext& context) {
  return exporter_ != nullptr && sampler_.Samples(model, context);
}

void Telemetry::Export(const CallFacts& call, const Span& span) {
  exporter_->Add(EncodeSpan(call, span));
}

void Telemetry::Log(const CallFacts& call) {
  if (access_log_) WriteAccessLog(call);
}

}  // namespace onnxd
