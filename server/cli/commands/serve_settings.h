#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/api/api.h"
#include "server/cli/command.h"

namespace onnxd {

// What the flags of `onnxd serve` set, with their defaults. config/onnxd.toml describes them.
struct ServeSettings {
  // The flags that need no conversion are set in here directly.
  ApiOptions api{.registry = {.root = "model-repository"}};

  std::string host = "127.0.0.1";
  int http_port = 8000;
  int grpc_port = 8001;
  int metrics_port = 8002;
  bool allow_http = true;
  bool allow_grpc = true;
  bool allow_metrics = true;
  std::string port_file;

  std::string control_mode = "auto";
  double poll_seconds = 1;
  bool demo = false;
  bool exit_on_error = false;

  // For these three, 0 is worked out from what the process may use.
  int threads = 0;
  int64_t memory_budget = 0;
  int64_t max_request_bytes = 0;
  int64_t batch_delay_microseconds = 0;
  double max_run_seconds = 300;

  double idle_timeout_seconds = 120;
  double max_connection_age_seconds = 300;
  double connection_age_grace_seconds = 0;
  double drain_seconds = 5;
  double exit_timeout_seconds = 20;

  TlsOptions tls;
  std::string admin_token_file;
  std::string inference_token_file;

  std::string log_level = "info";
  std::string log_format = "text";
  int log_verbose = 0;
  bool ignored = false;
};

std::vector<Flag> ServeFlags(ServeSettings& settings);

}  // namespace onnxd
