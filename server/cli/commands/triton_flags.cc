#include "server/cli/commands/triton_flags.h"

#include <limits>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/text.h"
#include "server/cli/commands/feature_flags.h"

namespace onnxd {
namespace {

using Texts = std::vector<std::string>;

constexpr double kMaxInt = std::numeric_limits<int>::max();

// The flags in `names`, which are separated by spaces, share a reason.
struct FlagGroup {
  std::string_view names;
  std::string_view reason;
};

constexpr FlagGroup kIgnored[] = {
    {"http-thread-count grpc-infer-thread-count buffer-manager-thread-count "
     "rate-limit rate-limit-resource host-policy",
     "all work shares --threads"},
    {"grpc-infer-allocation-pool-size grpc-max-response-pool-size",
     "all buffers share --memory-budget"},
    {"model-load-retry-count", "a load that fails for memory or I/O is always tried again"},
    {"backend-directory repoagent-directory cache-directory", "onnxd loads no plugins"},
    {"pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size "
     "min-supported-compute-capability model-load-gpu-limit enable-peer-access allow-gpu-metrics",
     "onnxd uses no GPU"},
    {"allow-cpu-metrics metrics-interval-ms metrics-config",
     "the set of metrics is fixed, and is read at each scrape"},
    {"http-header-forward-pattern grpc-header-forward-pattern",
     "an ONNX model cannot read request parameters"},
    {"sagemaker-address sagemaker-port sagemaker-safe-port-range sagemaker-thread-count "
     "vertex-ai-port vertex-ai-thread-count vertex-ai-default-model",
     "that endpoint is off"},
};

constexpr FlagGroup kRefused[] = {
    {"http-restricted-api grpc-restricted-protocol",
     "restrict calls with --admin-token-file and --inference-token-file"},
    {"trace-file trace-log-frequency",
     "no trace file is written; use --trace-config mode=opentelemetry, or --access-log"},
};

// These are accepted if their value turns the feature off.
constexpr FlagGroup kRefusedUnlessOff[] = {
    {"allow-sagemaker allow-vertex-ai", "use the Open Inference Protocol on --http-port"},
    {"model-namespacing", "give each model a name that no other repository has"},
    {"reuse-http-port reuse-grpc-port", "give each server its own port, behind a load balancer"},
};

bool IsOff(const std::string& value) {
  const std::string word = absl::AsciiStrToLower(value);
  return word == "false" || word == "off" || word == "0";
}

// Calls `use` with the name, the reason and each value of every flag of these groups that is given.
void AddGroups(std::span<const FlagGroup> groups, std::vector<Flag>& flags,
               const std::function<void(const std::string&, std::string_view, const Texts&)>& use) {
  for (const FlagGroup& group : groups) {
    for (const std::string_view word : absl::StrSplit(group.names, ' ')) {
      const std::string name = absl::StrCat("--", word);
      const auto set = [=](const Texts& values) { use(name, group.reason, values); };
      flags.push_back({name, Converted<Texts>{.set = set}});
    }
  }
}

// Of Triton's [BACKEND,]KEY=VALUE settings, only default-max-batch-size changes a reply.
void ReadBackendConfig(const std::string& setting, ServeSettings& s) {
  std::string_view value = absl::StripPrefix(setting, "onnxruntime,");
  int batch_size = 0;
  if (!absl::ConsumePrefix(&value, "default-max-batch-size=")) {
    s.Note(absl::StrCat("--backend-config ", Quoted(setting)), "onnxd has no backends to tune");
  } else if (absl::SimpleAtoi(value, &batch_size) && batch_size >= 0) {
    s.api.registry.config_defaults.default_max_batch_size = batch_size;
  } else {
    s.refusals.push_back(absl::StrCat(
        "--backend-config default-max-batch-size: expected a number from 0 up, but got ",
        Quoted(value)));
  }
}

// A flag that sets one of gRPC's channel arguments.
Flag GrpcArgumentFlag(std::string name, const char* argument, ServeSettings& s) {
  const auto set = [&s, argument](int64_t value) {
    s.transport.grpc_arguments[argument] = static_cast<int>(value);
  };
  return {.names = std::move(name), .target = Converted<int64_t>{.set = set}, .max = kMaxInt};
}

std::vector<Flag> HonouredFlags(ServeSettings& s) {
  ListenerOverrides& own = s.overrides;
  const auto backend_config = [&s](const Texts& settings) {
    for (const std::string& setting : settings) ReadBackendConfig(setting, s);
  };
  const auto permit_pings = [&s](bool permit) {
    s.transport.grpc_arguments["grpc.keepalive_permit_without_calls"] = permit ? 1 : 0;
  };
  return {
      {"--id", &s.api.server_name},
      {"--backend-config", Converted<Texts>{.set = backend_config}},
      {.names = "--http-address", .target = &own.http_host, .value_name = "ADDRESS"},
      {.names = "--grpc-address", .target = &own.grpc_host, .value_name = "ADDRESS"},
      {.names = "--metrics-address", .target = &own.metrics_host, .value_name = "ADDRESS"},
      {.names = "--http-max-input-size",
       .target = &own.max_http_request_bytes,
       .value_name = "SIZE",
       .min = 1},
      {"--grpc-use-ssl", &own.grpc_uses_tls},
      {"--grpc-use-ssl-mutual", &own.grpc_uses_mutual_tls},
      {"--grpc-server-cert", &own.grpc_tls.certificate_file},
      {"--grpc-server-key", &own.grpc_tls.key_file},
      {"--grpc-root-cert", &own.grpc_tls.client_ca_file},
      GrpcArgumentFlag("--grpc-keepalive-time", "grpc.keepalive_time_ms", s),
      GrpcArgumentFlag("--grpc-keepalive-timeout", "grpc.keepalive_timeout_ms", s),
      {"--grpc-keepalive-permit-without-calls", Converted<bool>{.set = permit_pings}},
      GrpcArgumentFlag("--grpc-http2-max-pings-without-data", "grpc.http2.max_pings_without_data",
                       s),
      GrpcArgumentFlag("--grpc-http2-min-recv-ping-interval-without-data",
                       "grpc.http2.min_ping_interval_without_data_ms", s),
      GrpcArgumentFlag("--grpc-http2-max-ping-strikes", "grpc.http2.max_ping_strikes", s),
      GrpcArgumentFlag("--grpc-max-connection-age", "grpc.max_connection_age_ms", s),
      GrpcArgumentFlag("--grpc-max-connection-age-grace", "grpc.max_connection_age_grace_ms", s),
      ChoiceFlag("--grpc-infer-response-compression-level", s.transport.grpc_compression_level, "",
                 {{"none", 0}, {"low", 1}, {"medium", 2}, {"high", 3}}),
      {"--log-info", &s.log.info},
      {"--log-warning", &s.log.warnings},
      {"--log-error", &s.log.errors},
      {"--log-file", &s.log.file},
  };
}

}  // namespace

std::vector<Flag> TritonFlags(ServeSettings& s) {
  std::vector<Flag> flags = HonouredFlags(s);
  std::ranges::move(OlderFeatureFlags(s), std::back_inserter(flags));
  for (const char* name : {"--strict-model-config", "--disable-auto-complete-config"}) {
    const auto note = [&s, name](bool) {
      s.Note(name, "a config is always checked against its model, and never required");
    };
    flags.push_back({name, Converted<bool>{.set = note}});
  }
  AddGroups(kIgnored, flags, [&s](const std::string& name, std::string_view reason, const Texts&) {
    s.Note(name, reason);
  });
  const auto refuse = [&s](const std::string& name, std::string_view reason, const Texts&) {
    s.refusals.push_back(absl::StrCat(name, " is not supported: ", reason));
  };
  AddGroups(kRefused, flags, refuse);
  AddGroups(kRefusedUnlessOff, flags,
            [refuse](const std::string& name, std::string_view reason, const Texts& values) {
              if (!std::ranges::all_of(values, IsOff)) refuse(name, reason, values);
            });
  for (Flag& flag : flags) flag.group = "";
  return flags;
}

}  // namespace onnxd
