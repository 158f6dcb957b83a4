#include "server/cli/commands/feature_flags.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

using Texts = std::vector<std::string>;

// A flag that may be repeated, each of whose values `read` takes or refuses.
Flag ListFlag(const std::string& name, ServeSettings& s,
              const std::function<absl::Status(const std::string&)>& read, std::string help = "") {
  const auto set = [&s, name, read](const Texts& values) {
    for (const std::string& value : values) {
      const absl::Status status = read(value);
      if (!status.ok()) s.refusals.emplace_back(At(name, status).message());
    }
  };
  return {name, Converted<Texts>{.set = set}, std::move(help), "SETTING"};
}

absl::Status ReadCacheConfig(std::string_view setting, int64_t& bytes) {
  if (!absl::ConsumePrefix(&setting, "local,size=")) {
    // The rest may hold a password.
    return Invalid("expected local,size=BYTES, the only cache that onnxd has, but got %s",
                   Quoted(setting.substr(0, setting.find('='))));
  }
  if (absl::SimpleAtoi(setting, &bytes) && bytes >= 0) return absl::OkStatus();
  return Invalid("expected a size in bytes, but got %s", Quoted(setting));
}

}  // namespace

std::vector<Flag> FeatureFlags(ServeSettings& s) {
  return {
      {"--access-log", &s.telemetry.access_log, "Log a line for each call, with its request id"},
      ListFlag(
          "--trace-config", s, [&s](const auto& text) { return s.telemetry.SetTraceConfig(text); },
          "Export OpenTelemetry spans: mode=opentelemetry, opentelemetry,url=URL, rate=N; may be "
          "repeated"),
      ListFlag(
          "--cache-config", s,
          [&s](const auto& text) { return ReadCacheConfig(text, s.response_cache_bytes); },
          "local,size=BYTES keeps replies for the models whose config has response_cache"),
      {"--allow-client-shm", &s.api.allow_shared_memory,
       "Let clients on this machine pass tensors in shared memory"},
  };
}

std::vector<Flag> OlderFeatureFlags(ServeSettings& s) {
  std::vector<Flag> flags = {{.names = "--response-cache-byte-size",
                              .target = &s.response_cache_bytes,
                              .value_name = "SIZE"}};
  for (const char* key : {"level", "rate", "count"}) {
    flags.push_back(ListFlag(absl::StrCat("--trace-", key), s, [&s, key](const auto& text) {
      return s.telemetry.SetTraceConfig(absl::StrCat(key, "=", text));
    }));
  }
  return flags;
}

}  // namespace onnxd
