// Decides which calls are traced, by settings that can change while the server runs.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/metrics/call_record.h"
#include "server/telemetry/telemetry_options.h"

namespace onnxd {

// As Triton's calls have them: "trace_level" is {"TIMESTAMPS"}, and "trace_rate" {"1000"}.
using TraceSettingTexts = std::map<std::string, std::vector<std::string>>;

// Thread-safe. An empty `model` stands for the server.
class TraceSampler {
 public:
  TraceSampler(const TraceSettings& initial, SamplerOptions sampler);

  bool Samples(std::string_view model, const TraceContext& context);

  TraceSettingTexts Settings(std::string_view model) const;
  // Makes all of the changes, or none. An empty list gives a model the server's setting again, and
  // the server the one that it started with.
  absl::Status Change(const std::string& model, const TraceSettingTexts& changes);

 private:
  struct Scope {
    TraceSettings settings;
    // The calls that its rate has been applied to.
    int64_t calls = 0;
  };

  const TraceSettings initial_;
  const SamplerOptions sampler_;
  mutable absl::Mutex mutex_;
  Scope server_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Scope, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
