#include "server/cli/commands/serve_settings.h"

namespace onnxd {
namespace {

constexpr double kMaxPort = 65535;
// Keeps every duration within what the clocks can add.
constexpr double kMaxSeconds = 1e6;

Flag Seconds(std::string names, double& target, std::string help) {
  return {std::move(names), &target, std::move(help), "SECONDS", false, {}, {}, 0, kMaxSeconds};
}

Flag Number(std::string names, decltype(Flag::target) target, std::string help, double min = 0,
            double max = 1e15) {
  return {std::move(names), target, std::move(help), "N", false, {}, {}, min, max};
}

Flag Choice(std::string names, std::string& target, std::string help,
            std::vector<std::string> choices) {
  return {std::move(names), &target, std::move(help), "TEXT", false, {}, std::move(choices)};
}

// Second spellings are those that KServe passes to Triton and to OpenVINO Model Server.
std::vector<Flag> ModelFlags(ServeSettings& s) {
  RegistryOptions& r = s.api.registry;
  return {
      {"--model-repository,--model-store,--model_path", &r.root,
       "Where models are kept: a repository, one model's folder, or an .onnx file", "DIR"},
      {"--model-name,--model_name", &r.model_name, "The name, if that is one model", "NAME"},
      {"--demo", &s.demo, "Also serve a small classifier of handwritten digits, as `digits`"},
      Choice("--model-control-mode", s.control_mode, "Which models load, and who may change that",
             {"auto", "none", "poll", "explicit"}),
      {"--load-model", &r.startup_models, "What explicit mode loads at the start; * is all",
       "NAME"},
      Seconds("--repository-poll-secs,--file_system_poll_wait_seconds", s.poll_seconds,
              "How often to look for changes; 0 is never"),
      Number("--keep-versions", &r.keep_versions, "Uploaded versions to keep of a model; 0 is all"),
      {"--exit-on-error", &s.exit_on_error, "Exit if a model fails to load at the start"},
      {"--strict-readiness", &s.api.strict_readiness, "Be unready while a model fails to load"},
      {"--strict-model-config,--disable-auto-complete-config", &s.ignored,
       "Ignored: a config is always checked against its model, and never required"},
  };
}

std::vector<Flag> NetworkFlags(ServeSettings& s) {
  return {
      {"--host", &s.host, "The address to listen on; 0.0.0.0 is all", "ADDRESS"},
      Number("--http-port,--rest_port", &s.http_port, "The REST port; 0 is any free one", 0,
             kMaxPort),
      Number("--grpc-port,--port", &s.grpc_port, "The gRPC port", 0, kMaxPort),
      Number("--metrics-port", &s.metrics_port, "The port of /metrics", 0, kMaxPort),
      {"--allow-http", &s.allow_http, "=false leaves the REST port closed"},
      {"--allow-grpc", &s.allow_grpc, "=false leaves the gRPC port closed"},
      {"--allow-metrics", &s.allow_metrics, "=false leaves the metrics port closed"},
      {"--port-file", &s.port_file, "Once ready, write the ports here as JSON", "FILE"},
      Seconds("--idle-timeout-seconds", s.idle_timeout_seconds,
              "Close connections and uploads that stall this long; 0 is never"),
      Seconds("--max-connection-age-seconds", s.max_connection_age_seconds,
              "Ask clients to reconnect after this long; 0 is never"),
      Seconds("--connection-age-grace-seconds", s.connection_age_grace_seconds,
              "Then cut gRPC calls that last this much longer; 0 is never"),
      Seconds("--drain-seconds", s.drain_seconds, "After SIGTERM, be unready but serve this long"),
      Seconds("--exit-timeout-secs", s.exit_timeout_seconds,
              "Then wait this long for calls in progress"),
  };
}

std::vector<Flag> SchedulingFlags(ServeSettings& s) {
  SchedulerOptions& scheduler = s.api.scheduler;
  return {
      Number("--threads", &s.threads, "Threads for inference; 0 is the CPUs available", 0, 4096),
      {"--memory-budget", &s.memory_budget,
       "For weights, runs and waiting requests; 0 is 90% of the memory available", "SIZE"},
      Number("--max-queue-size", &scheduler.max_queue_size, "Requests that may wait for a model",
             1),
      Number("--max-batch-rows", &scheduler.max_batch_rows,
             "The most rows to merge into one run; 1 turns batching off", 1),
      Number("--batch-delay-microseconds", &s.batch_delay_microseconds,
             "How long a request may wait for others to join it", 0, 1e6 * kMaxSeconds),
  };
}

std::vector<Flag> LimitFlags(ServeSettings& s) {
  UploadLimits& upload = s.api.registry.upload_limits;
  ModelLimits& model = s.api.registry.load.limits;
  return {
      {"--max-request-bytes", &s.max_request_bytes,
       "Of one request, inflated; 0 is an eighth of the memory budget, up to 1 GiB", "SIZE"},
      Seconds("--max-run-seconds", s.max_run_seconds, "Of one run; 0 is no limit"),
      {"--max-upload-bytes", &upload.max_upload_bytes, "Of one upload", "SIZE"},
      Number("--max-upload-files", &upload.max_upload_files, "Of one upload", 1),
      Number("--max-uploads", &upload.max_uploads, "Uploads and checks in progress"),
      Number("--max-nodes", &model.max_nodes, "Of a model, with its functions expanded", 1),
      Number("--max-rank", &model.max_rank, "Of a tensor", 1, 1024),
      Number("--max-subgraph-depth", &model.max_subgraph_depth, "Of If, Loop and Scan", 0, 100),
      Number("--max-function-depth", &model.max_function_depth, "Of function calls", 0, 100),
      {"--max-folded-bytes", &model.max_folded_bytes, "That constant folding may add", "SIZE"},
      Number("--max-folding-seconds", &model.max_folding_seconds, "Of constant folding", 1,
             kMaxSeconds),
  };
}

std::vector<Flag> AccessFlags(ServeSettings& s) {
  return {
      {"--admin-token-file", &s.admin_token_file,
       "The token for calls that change or check models (or set ONNXD_ADMIN_TOKEN); with none, "
       "only loopback peers may make them",
       "FILE"},
      {"--inference-token-file", &s.inference_token_file,
       "The token for inference and metadata (or set ONNXD_INFERENCE_TOKEN)", "FILE"},
      {"--allowed-host", &s.api.access.allowed_hosts,
       "A name, beside localhost, under which admin calls without a token are taken", "NAME"},
      {"--tls-cert-file", &s.tls.certificate_file, "Serve gRPC and REST over TLS", "FILE"},
      {"--tls-key-file", &s.tls.key_file, "That certificate's private key", "FILE"},
      {"--tls-client-ca-file", &s.tls.client_ca_file,
       "Require client certificates that these authorities signed", "FILE"},
  };
}

std::vector<Flag> LogFlags(ServeSettings& s) {
  return {
      Choice("--log-level", s.log_level, "The least serious messages to log",
             {"debug", "info", "warning", "error"}),
      Choice("--log-format", s.log_format, "Of the lines on standard error", {"text", "json"}),
      Number("--log-verbose", &s.log_verbose, "Above 0, the same as --log-level debug"),
  };
}

}  // namespace

std::vector<Flag> ServeFlags(ServeSettings& settings) {
  std::vector<Flag> flags;
  for (const auto& [group, make] :
       {std::pair("Models", &ModelFlags), std::pair("Network", &NetworkFlags),
        std::pair("Scheduling", &SchedulingFlags), std::pair("Limits", &LimitFlags),
        std::pair("Access", &AccessFlags), std::pair("Logs", &LogFlags)}) {
    for (Flag& flag : make(settings)) {
      flag.group = group;
      flags.push_back(std::move(flag));
    }
  }
  return flags;
}

}  // namespace onnxd
