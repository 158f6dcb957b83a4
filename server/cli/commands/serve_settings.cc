#include "server/cli/commands/serve_settings.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/memory.h"
#include "engine/base/resources.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/version.h"
#include "server/cli/commands/feature_flags.h"
#include "server/cli/commands/triton_flags.h"
#include "server/cli/demo.h"
#include "server/cli/token.h"
#include "server/servables/response_cache.h"
#include "server/telemetry/telemetry.h"

namespace onnxd {
namespace {

constexpr double kMaxPort = 65535;

Flag NumberFlag(std::string names, decltype(Flag::target) target, std::string help, double min = 0,
                double max = 1e15) {
  return {std::move(names), std::move(target), std::move(help), "N", false, {}, {}, min, max};
}

// Folders and buckets have different defaults, and the flag replaces both.
Flag PollFlag(ServeSettings& s) {
  Flag flag = SecondsFlag("--repository-poll-secs,--file_system_poll_wait_seconds",
                          s.api.registry.poll_interval,
                          "How often to look for changes; 0 is never. If unset, 15 for buckets");
  auto& set = std::get<Converted<double>>(flag.target).set;
  set = [&s, set_for_folders = set](double seconds) {
    set_for_folders(seconds);
    s.mirrors.poll_interval = s.api.registry.poll_interval;
  };
  return flag;
}

// The alternative flag spellings are the ones that KServe passes to Triton and to OpenVINO Model
// Server.
std::vector<Flag> ModelFlags(ServeSettings& s) {
  RegistryOptions& r = s.api.registry;
  return {
      {"--model-repository,--model-store,--model_path,--model-repo", &s.repositories,
       "Where models are kept: a repository, one model's folder, an .onnx file, or an s3:// URL; "
       "may be repeated",
       "DIR"},
      {"--model-name,--model_name", &r.model_name, "The name, if that is one model", "NAME"},
      {"--default-model", &s.api.default_model,
       "The model for task routes, such as /embed, when a request names none", "NAME"},
      {"--demo", &s.demo, "Also serve a small classifier of handwritten digits, as `digits`"},
      ChoiceFlag("--model-control-mode", r.control_mode,
                 "Which models load, and who may change that",
                 {{"auto", ControlMode::kAuto},
                  {"none", ControlMode::kNone},
                  {"poll", ControlMode::kPoll},
                  {"explicit", ControlMode::kExplicit},
                  {"on-demand", ControlMode::kOnDemand}}),
      {"--load-model", &r.startup_models,
       "What explicit and on-demand modes load at the start; * is all", "NAME"},
      PollFlag(s),
      {"--cache-folder", &s.mirrors.cache_folder,
       "Where the copies of s3:// repositories are kept; by default in the temporary folder",
       "DIR"},
      NumberFlag("--keep-versions", &r.keep_versions,
                 "Uploaded versions to keep of a model; 0 is all"),
      NumberFlag("--model-load-thread-count", &r.load_threads,
                 "Models that load at once at the start", 1),
      {"--model-config-name", &r.config_name,
       "Prefer a model's configs/NAME.pbtxt to its config.pbtxt", "NAME"},
      {"--triton-defaults", &r.config_defaults.triton_defaults,
       "Where a config is silent, use Triton's batch size and shapes; always send raw gRPC "
       "replies"},
      ChoiceFlag("--precision", r.load.precision,
                 "Of large matmuls and convolutions, where a model's onnxd.json does not say",
                 {{"float32", Precision::kFloat32}, {"bf16", Precision::kBFloat16}}),
      {"--exit-on-error", &s.exit_on_error, "Exit if a model fails to load at the start"},
      {"--strict-readiness", &s.api.strict_readiness, "Be unready while a model fails to load"},
      {"--require-model", &s.api.require_model, "Be unready while no model is loaded"},
  };
}

std::vector<Flag> NetworkFlags(ServeSettings& s) {
  TransportOptions& t = s.transport;
  return {
      {"--host", &t.host, "The address to listen on; 0.0.0.0 is all", "ADDRESS"},
      NumberFlag("--http-port,--rest_port", &t.http_port, "The REST port; 0 is any free one", 0,
                 kMaxPort),
      NumberFlag("--grpc-port,--port", &t.grpc_port, "The gRPC port", 0, kMaxPort),
      NumberFlag("--metrics-port", &t.metrics_port, "The port of /metrics", 0, kMaxPort),
      {"--allow-http", &t.allow_http, "=false leaves the REST port closed"},
      {"--allow-grpc", &t.allow_grpc, "=false leaves the gRPC port closed"},
      {"--allow-metrics", &t.allow_metrics, "=false leaves the metrics port closed"},
      {"--port-file", &s.port_file, "Once ready, write the ports here as JSON", "FILE"},
      SecondsFlag("--idle-timeout-seconds", t.idle_timeout,
                  "Close connections and uploads that stall this long; 0 is never"),
      SecondsFlag("--max-connection-age-seconds", t.max_connection_age,
                  "Ask clients to reconnect after this long; 0 is never"),
      SecondsFlag("--connection-age-grace-seconds", t.connection_age_grace,
                  "Then cut gRPC calls that last this much longer; 0 is never"),
      SecondsFlag("--drain-seconds", s.drain_time, "After SIGTERM, be unready but serve this long"),
      SecondsFlag("--exit-timeout-secs", s.exit_timeout,
                  "Then wait this long for calls in progress"),
  };
}

std::vector<Flag> SchedulingFlags(ServeSettings& s) {
  SchedulerOptions& scheduler = s.api.scheduler;
  return {
      NumberFlag("--threads", &scheduler.threads, "Threads for inference; 0 is the CPUs available",
                 0, 4096),
      {"--memory-budget", &s.memory_budget,
       "For weights, runs and waiting requests; 0 is 90% of the memory available", "SIZE"},
      NumberFlag("--max-queue-size", &scheduler.max_queue_size,
                 "Requests that may wait for a model", 1),
      NumberFlag("--max-batch-rows", &scheduler.max_batch_rows,
                 "The largest batch size that requests are merged into; 1 turns batching off", 1),
      MicrosecondsFlag("--batch-delay-microseconds", scheduler.batch_delay,
                       "How long a request may wait for others to join it"),
  };
}

std::vector<Flag> LimitFlags(ServeSettings& s) {
  UploadLimits& upload = s.api.registry.upload_limits;
  ModelLimits& model = s.api.registry.load.limits;
  TaskLimits& task = s.api.registry.task_limits;
  return {
      {"--max-request-bytes", &s.transport.max_request_bytes,
       "Of one request, inflated; 0 is an eighth of the memory budget, up to 1 GiB", "SIZE"},
      SecondsFlag("--max-run-seconds", s.api.scheduler.max_run_time, "Of one run; 0 is no limit"),
      NumberFlag("--max-inputs", &task.max_inputs, "Texts or images in one request", 1, 1e9),
      {"--max-text-bytes", &task.max_text_bytes, "Of one text, before it is tokenized", "SIZE"},
      NumberFlag("--max-image-pixels", &task.max_image_pixels,
                 "Of one image, before and after it is resized", 1, 1e12),
      NumberFlag("--max-audio-seconds", &task.max_audio_seconds, "Of one audio file", 1, 1e7),
      NumberFlag("--max-sequences", &task.max_sequences,
                 "Requests that one model generates for at once; more wait", 1, 1024),
      {"--max-upload-bytes", &upload.max_upload_bytes, "Of one upload", "SIZE"},
      NumberFlag("--max-upload-files", &upload.max_upload_files, "Of one upload", 1),
      NumberFlag("--max-uploads", &upload.max_uploads, "Uploads and checks in progress"),
      NumberFlag("--max-nodes", &model.max_nodes, "Of a model, with its functions expanded", 1),
      NumberFlag("--max-rank", &model.max_rank, "Of a tensor", 1, 1024),
      NumberFlag("--max-subgraph-depth", &model.max_subgraph_depth, "Of If, Loop and Scan", 0, 100),
      NumberFlag("--max-function-depth", &model.max_function_depth, "Of function calls", 0, 100),
      {"--max-folded-bytes", &model.max_folded_bytes, "That constant folding may add", "SIZE"},
      NumberFlag("--max-folding-seconds", &model.max_folding_seconds, "Of constant folding", 1,
                 kMaxFlagSeconds),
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
      {"--tls-cert-file", &s.transport.tls.certificate_file, "Serve gRPC and REST over TLS",
       "FILE"},
      {"--tls-key-file", &s.transport.tls.key_file, "That certificate's private key", "FILE"},
      {"--tls-client-ca-file", &s.transport.tls.client_ca_file,
       "Require client certificates that these authorities signed", "FILE"},
  };
}

std::vector<Flag> LogFlags(ServeSettings& s) {
  return {
      ChoiceFlag("--log-level", s.log.level, "The least serious messages to log",
                 {{"debug", LogLevel::kDebug},
                  {"info", LogLevel::kInfo},
                  {"warning", LogLevel::kWarning},
                  {"error", LogLevel::kError}}),
      ChoiceFlag("--log-format", s.log.format, "Of the lines on standard error",
                 {{"text", LogFormat::kText},
                  {"json", LogFormat::kJson},
                  {"default", LogFormat::kText},
                  {"ISO8601", LogFormat::kText}}),
      NumberFlag("--log-verbose", &s.log.verbosity, "Above 0, the same as --log-level debug"),
  };
}

void FindRefusals(ServeSettings& s) {
  const auto refuse_if = [&s](bool wrong, std::string message) {
    if (wrong) s.refusals.push_back(std::move(message));
  };
  const TlsOptions& tls = s.transport.tls;
  refuse_if(tls.certificate_file.empty() != tls.key_file.empty() ||
                (tls.certificate_file.empty() && !tls.client_ca_file.empty()),
            "TLS needs both --tls-cert-file and --tls-key-file");
  const ListenerOverrides& own = s.overrides;
  refuse_if((own.grpc_uses_tls || own.grpc_uses_mutual_tls) &&
                (own.grpc_tls.certificate_file.empty() || own.grpc_tls.key_file.empty()),
            "--grpc-use-ssl needs both --grpc-server-cert and --grpc-server-key");
  refuse_if(own.grpc_uses_mutual_tls && own.grpc_tls.client_ca_file.empty(),
            "--grpc-use-ssl-mutual needs --grpc-root-cert");
  refuse_if(!s.transport.allow_grpc && !s.transport.allow_http,
            "gRPC and REST cannot both be turned off");
}

void NoteUnknownVariables(ServeSettings& s) {
  absl::flat_hash_set<std::string> known = {"ONNXD_CONFIG", "ONNXD_SERVER", "ONNXD_ADMIN_TOKEN",
                                            "ONNXD_INFERENCE_TOKEN"};
  for (const Flag& flag : ServeFlags(s)) {
    known.insert(VariableOf(flag.names.substr(2, flag.names.find(',') - 2)));
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    // Kubernetes sets such variables for each Service whose name starts with "onnxd".
    const bool is_service_link = absl::StrContains(name, "_SERVICE_") ||
                                 absl::StrContains(name, "_PORT_") ||
                                 absl::StrContains(*entry, "=tcp://");
    if (name.starts_with("ONNXD_") && !known.contains(name) && !is_service_link) {
      s.Note(name, "there is no such setting");
    }
  }
}

void FindUnusedSettings(ServeSettings& s) {
  const RegistryOptions& registry = s.api.registry;
  if (!registry.startup_models.empty() && registry.control_mode != ControlMode::kExplicit &&
      registry.control_mode != ControlMode::kOnDemand) {
    s.Note("--load-model",
           "every model is loaded unless --model-control-mode is explicit or on-demand");
  }
  const ListenerOverrides& own = s.overrides;
  if (!own.grpc_tls.certificate_file.empty() && !own.grpc_uses_tls && !own.grpc_uses_mutual_tls) {
    s.Note("--grpc-server-cert", "--grpc-use-ssl is not set");
  }
  NoteUnknownVariables(s);
}

}  // namespace

void ServeSettings::Note(std::string_view setting, std::string_view reason) {
  notes.push_back(absl::StrCat(setting, " has no effect: ", reason));
}

TransportOptions OptionsOf(const ServeSettings& settings, net::Port listener) {
  TransportOptions options = settings.transport;
  const ListenerOverrides& own = settings.overrides;
  const std::string& host = listener == net::Port::kRest   ? own.http_host
                            : listener == net::Port::kGrpc ? own.grpc_host
                                                           : own.metrics_host;
  if (!host.empty()) options.host = host;
  if (listener == net::Port::kRest && own.max_http_request_bytes > 0) {
    options.max_request_bytes = own.max_http_request_bytes;
  }
  if (listener == net::Port::kGrpc && (own.grpc_uses_tls || own.grpc_uses_mutual_tls)) {
    options.tls = own.grpc_tls;
    if (!own.grpc_uses_mutual_tls) options.tls.client_ca_file.clear();
  }
  return options;
}

std::vector<Flag> ServeFlags(ServeSettings& settings) {
  std::vector<Flag> flags;
  for (const auto& [group, make] :
       {std::pair("Models", &ModelFlags), std::pair("Network", &NetworkFlags),
        std::pair("Scheduling", &SchedulingFlags), std::pair("Limits", &LimitFlags),
        std::pair("Access", &AccessFlags), std::pair("Logs", &LogFlags),
        std::pair("Off unless asked for", &FeatureFlags)}) {
    for (Flag& flag : make(settings)) {
      flag.group = group;
      flags.push_back(std::move(flag));
    }
  }
  std::ranges::move(TritonFlags(settings), std::back_inserter(flags));
  return flags;
}

absl::Status CompleteSettings(ServeSettings& s) {
  if (s.repositories.empty() || std::ranges::count(s.repositories, "") > 0) {
    return Invalid("--model-repository is empty");
  }
  s.api.registry.root = s.repositories.front();
  s.api.registry.more_roots.assign(s.repositories.begin() + 1, s.repositories.end());
  const ControlMode mode = s.api.registry.control_mode;
  if (mode == ControlMode::kNone) s.mirrors.poll_interval = {};
  s.mirrors.fetch_at_load = mode == ControlMode::kExplicit || mode == ControlMode::kOnDemand;
  s.mirrors.exit_on_error = s.exit_on_error;
  TransportOptions& transport = s.transport;
  FindRefusals(s);
  if (!s.refusals.empty()) return Invalid("%s", absl::StrJoin(s.refusals, ". "));
  FindUnusedSettings(s);
  for (const std::string& note : s.notes) spdlog::warn("{}", note);
  transport.raw_grpc_replies = s.api.registry.config_defaults.triton_defaults;

  AccessOptions& access = s.api.access;
  ASSIGN_OR_RETURN(access.admin_token, ReadToken(s.admin_token_file, "ONNXD_ADMIN_TOKEN"));
  ASSIGN_OR_RETURN(access.inference_token,
                   ReadToken(s.inference_token_file, "ONNXD_INFERENCE_TOKEN"));

  if (s.memory_budget > 0) SetMemoryBudget(s.memory_budget);
  if (transport.max_request_bytes == 0) {
    transport.max_request_bytes = std::min<int64_t>(MemoryBudget() / 8, 1 << 30);
  }
  int& threads = s.api.scheduler.threads;
  if (threads == 0) threads = AvailableCpus();
  transport.threads = std::max(2, std::min(threads, AvailableCpus()));

  if (s.response_cache_bytes > 0) {
    s.api.registry.cache = std::make_shared<ResponseCache>(s.response_cache_bytes);
  }
  ASSIGN_OR_RETURN(
      s.api.telemetry,
      Telemetry::Start(s.telemetry, {{"service.name", s.api.server_name},
                                     {"service.version", std::string(ServerVersion())}}));

  if (s.demo) {
    ASSIGN_OR_RETURN(s.api.registry.extra_models[std::string(kDemoName)], DemoModelPath());
  }
  return absl::OkStatus();
}

}  // namespace onnxd
