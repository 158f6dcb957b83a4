#include "server/telemetry/trace_sampler.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr int64_t kDefaultRate = 1000;
constexpr int64_t kUnlimited = -1;
constexpr std::string_view kMode = "opentelemetry";

void Inherit(TraceSettings& settings, const TraceSettings& from) {
  if (!settings.on) settings.on = from.on;
  if (!settings.rate) settings.rate = from.rate;
  if (!settings.count) settings.count = from.count;
}

// By the id's last 56 bits, which W3C makes random, so that every service decides alike.
bool IsWithinRatio(absl::uint128 trace_id, double ratio) {
  constexpr uint64_t kRange = uint64_t{1} << 56;
  return absl::Uint128Low64(trace_id) % kRange < static_cast<uint64_t>(ratio * kRange);
}

absl::Status SetByCall(std::string_view key, const std::vector<std::string>& values,
                       TraceSettings& settings) {
  if (key == "trace_mode") {
    return values.size() == 1 && values[0] == kMode ? absl::OkStatus()
                                                    : Invalid("a call cannot change it");
  }
  if (key == "log_frequency") return settings.Set("log-frequency", values);
  return settings.Set(absl::ConsumePrefix(&key, "trace_") ? key : "", values);
}

}  // namespace

TraceSampler::TraceSampler(const TraceSettings& initial, SamplerOptions sampler)
    : initial_(initial), sampler_(sampler), server_{initial} {}

bool TraceSampler::Samples(std::string_view model, const TraceContext& context) {
  const absl::MutexLock lock(mutex_);
  const auto found = models_.find(model);
  Scope& own = found == models_.end() ? server_ : found->second;
  if (!(own.settings.on ? own : server_).settings.on.value_or(false)) return false;
  if (context.parent_span != 0 && sampler_.follows_parent) return context.sampled;

  std::optional<int64_t>& count = (own.settings.count ? own : server_).settings.count;
  if (count == 0) return false;
  Scope& rated = own.settings.rate ? own : server_;
  const int64_t rate = rated.settings.rate.value_or(kDefaultRate);
  const bool sampled = !rated.settings.rate && sampler_.ratio
                           ? IsWithinRatio(context.trace_id, *sampler_.ratio)
                           : rate > 0 && ++rated.calls % rate == 0;
  if (sampled && count && *count > 0) --*count;
  return sampled;
}

TraceSettingTexts TraceSampler::Settings(std::string_view model) const {
  TraceSettings settings;
  {
    const absl::MutexLock lock(mutex_);
    if (const auto own = models_.find(model); own != models_.end()) settings = own->second.settings;
    Inherit(settings, server_.settings);
  }
  if (!settings.rate && sampler_.ratio) {
    settings.rate = *sampler_.ratio == 0 ? 0 : std::llround(std::min(1 / *sampler_.ratio, 1e18));
  }
  return {{"trace_level", {settings.on.value_or(false) ? "TIMESTAMPS" : "OFF"}},
          {"trace_rate", {absl::StrCat(settings.rate.value_or(kDefaultRate))}},
          {"trace_count", {absl::StrCat(settings.count.value_or(kUnlimited))}},
          {"trace_mode", {std::string(kMode)}}};
}

absl::Status TraceSampler::Change(const std::string& model, const TraceSettingTexts& changes) {
  const absl::MutexLock lock(mutex_);
  Scope& scope = model.empty() ? server_ : models_[model];
  TraceSettings settings = scope.settings;
  for (const auto& [key, values] : changes) {
    RETURN_IF_ERROR(At("trace setting " + Quoted(key), SetByCall(key, values, settings)));
  }
  if (model.empty()) Inherit(settings, initial_);
  scope = {settings};
  return absl::OkStatus();
}

}  // namespace onnxd
