// The settings of `onnxd serve`. A flag writes straight into the options of the layer that uses it,
// so a new setting is a field there and a row in serve_settings.cc. config/onnxd.toml describes it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/api/api.h"
#include "server/api/transport_options.h"
#include "server/cli/command.h"
#include "server/metrics/logging.h"

namespace onnxd {

struct ServeSettings {
  // CompleteSettings replaces the zeros here, and that of `memory_budget`, by what the process may
  // use.
  ApiOptions api{.scheduler = {.threads = 0}};
  TransportOptions transport{.max_request_bytes = 0};
  LogOptions log;

  // The rest concern the process as a whole.
  std::vector<std::string> repositories = {"model-repository"};
  int64_t memory_budget = 0;
  std::string port_file;
  bool demo = false;
  bool exit_on_error = false;
  std::chrono::milliseconds drain_time = std::chrono::seconds(5);
  std::chrono::milliseconds exit_timeout = std::chrono::seconds(20);
  std::string admin_token_file;
  std::string inference_token_file;
  // The target of the flags that have no effect.
  bool ignored = false;
};

std::vector<Flag> ServeFlags(ServeSettings& settings);

// Refuses settings that contradict each other, reads the tokens, sets the memory budget, and works
// out the defaults that depend on the machine.
absl::Status CompleteSettings(ServeSettings& settings);

}  // namespace onnxd
