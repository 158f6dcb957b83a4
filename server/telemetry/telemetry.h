// The server's access log and traces.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/metrics/call_record.h"
#include "server/telemetry/span_exporter.h"
#include "server/telemetry/trace_sampler.h"

namespace onnxd {

// Thread-safe.
class Telemetry final : public CallObserver {
 public:
  // Reads the OTEL_* variables, and starts a thread for the access log and one for spans, each only
  // if it is needed. `resource` describes the server where nothing else does.
  static absl::StatusOr<std::shared_ptr<Telemetry>> Start(
      const TelemetryOptions& options, const std::map<std::string, std::string>& resource);

  // With the defaults, it is off.
  explicit Telemetry(bool access_log = false, std::shared_ptr<SpanExporter> exporter = nullptr,
                     const TraceSettings& settings = {}, SamplerOptions sampler = {});
  ~Telemetry() override;

  // Whether calls need a CallRecord. It never changes.
  bool on() const { return access_log_ || exporter_ != nullptr; }
  TraceSampler& sampler() { return sampler_; }
  // Null if there is no collector.
  SpanExporter* exporter() const { return exporter_.get(); }

  bool Samples(std::string_view model, const TraceContext& context) override;
  void Export(const CallFacts& call, const Span& span) override;
  void Log(const CallFacts& call) override;

 private:
  const bool access_log_;
  const std::shared_ptr<SpanExporter> exporter_;
  TraceSampler sampler_;
};

}  // namespace onnxd
