// The settings of `onnxd serve`. A flag writes straight into the options of the layer that uses it,
// so a new setting is a field there and a row in serve_settings.cc. config/onnxd.toml describes it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/api/api.h"
#include "server/api/transport_options.h"
#include "server/cli/command.h"
#include "server/metrics/logging.h"
#include "server/net/listener.h"
#include "server/sources/s3/mirrors.h"
#include "server/telemetry/telemetry_options.h"

namespace onnxd {

// Triton's settings for one listener, which win over those for all. Empty or zero is unset.
struct ListenerOverrides {
  std::string http_host;
  std::string grpc_host;
  std::string metrics_host;
  int64_t max_http_request_bytes = 0;
  bool grpc_uses_tls = false;
  bool grpc_uses_mutual_tls = false;
  TlsOptions grpc_tls;
};

struct ServeSettings {
  // Records that a setting has no effect, and why, for the log.
  void Note(std::string_view setting, std::string_view reason);

  // CompleteSettings replaces the zero defaults here, and in `memory_budget`, with the resources
  // available to the process.
  ApiOptions api{.scheduler = {.threads = 0}};
  TransportOptions transport{.max_request_bytes = 0};
  ListenerOverrides overrides;
  LogOptions log;
  TelemetryOptions telemetry;
  // 0 is no response cache.
  int64_t response_cache_bytes = 0;
  s3::MirrorOptions mirrors;

  // The settings below apply to the whole process.
  std::vector<std::string> repositories = {"model-repository"};
  int64_t memory_budget = 0;
  std::string port_file;
  bool demo = false;
  bool exit_on_error = false;
  std::chrono::milliseconds drain_time = std::chrono::seconds(5);
  std::chrono::milliseconds exit_timeout = std::chrono::seconds(20);
  std::string admin_token_file;
  std::string inference_token_file;

  // What the flags could not do. Any refusal stops the start.
  std::vector<std::string> notes;
  std::vector<std::string> refusals;
};

std::vector<Flag> ServeFlags(ServeSettings& settings);

// `settings.transport` with that listener's overrides.
TransportOptions OptionsOf(const ServeSettings& settings, net::Port listener);

// Refuses settings that cannot be followed, logs those that have no effect, reads the tokens, sets
// the memory budget, and works out the defaults that depend on the machine.
absl::Status CompleteSettings(ServeSettings& settings);

}  // namespace onnxd
