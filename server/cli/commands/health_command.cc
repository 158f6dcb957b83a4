// onnxd health. It is the image's health check, so by default it finds the server's listeners from
// the server's own settings.
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "engine/base/status.h"
#include "server/api/address.h"
#include "server/cli/client.h"
#include "server/cli/commands/commands.h"
#include "server/cli/commands/serve_settings.h"
#include "server/cli/http_probe.h"
#include "server/cli/output.h"

namespace onnxd {
namespace {

// "serve" and, in a container whose first process is the server or starts it, the server's flags.
std::vector<std::string> ServeArguments() {
  std::vector<std::string> arguments = {"serve"};
  std::ifstream command_line("/proc/1/cmdline");
  bool is_flag = false;
  std::string previous;
  for (std::string word; std::getline(command_line, word, '\0');) {
    if (is_flag) arguments.push_back(word);
    const std::string name = std::filesystem::path(word).filename();
    is_flag |= name == "tritonserver" || (previous == "onnxd" && name == "serve");
    previous = name;
  }
  return arguments;
}

std::string AddressOf(const TransportOptions& listener, int port) {
  if (!IsWildcardHost(listener.host)) return JoinHostPort(listener.host, port);
  return JoinHostPort(listener.host == "0.0.0.0" ? "127.0.0.1" : "::1", port);
}

absl::StatusOr<bool> ProbeGrpc(const ClientOptions& options) {
  ASSIGN_OR_RETURN(const auto client, Client::Create(options, Privilege::kNone));
  return client->Ready();
}

// The answer of the first listener that gives one. The metrics port does even under mutual TLS.
absl::StatusOr<bool> ProbeListeners(const ServeSettings& server, double timeout_seconds) {
  absl::StatusOr<bool> ready = Invalid("every listener is turned off");
  if (const TransportOptions grpc = OptionsOf(server, net::Port::kGrpc); grpc.allow_grpc) {
    ClientOptions options = {.server = AddressOf(grpc, grpc.grpc_port),
                             .tls = !grpc.tls.certificate_file.empty(),
                             .timeout_seconds = timeout_seconds,
                             .verify_server = false};
    if (!grpc.tls.client_ca_file.empty()) {
      options.certificate_file = grpc.tls.certificate_file;
      options.key_file = grpc.tls.key_file;
    }
    ready = ProbeGrpc(options);
  }
  const std::chrono::seconds timeout(std::llround(std::ceil(timeout_seconds)));
  if (const TransportOptions metrics = OptionsOf(server, net::Port::kMetrics);
      !ready.ok() && metrics.allow_metrics) {
    ready = ProbeHttp(AddressOf(metrics, metrics.metrics_port), false, timeout);
  }
  if (const TransportOptions rest = OptionsOf(server, net::Port::kRest);
      !ready.ok() && rest.allow_http) {
    ready = ProbeHttp(AddressOf(rest, rest.http_port), !rest.tls.certificate_file.empty(), timeout);
  }
  return ready;
}

int ReportReadiness(const absl::StatusOr<bool>& ready) {
  if (!ready.ok()) return FailCall(ready.status(), false);
  if (!*ready) return FailCall(absl::FailedPreconditionError("the server is not ready"), false);
  PrintLine("ready");
  return 0;
}

int Health(const ClientOptions& options, const ClientOptions& defaults) {
  if (options.server != defaults.server || options.UsesTls()) {
    const auto client = Client::Create(options, Privilege::kNone);
    return client.ok() ? ReportReadiness((*client)->Ready())
                       : Fail(client.status(), kExitUsage, false);
  }
  std::signal(SIGPIPE, SIG_IGN);
  ServeSettings server;
  const Command probe = {
      .name = "serve", .flags = ServeFlags(server), .configurable = true, .run = [&] {
        return ReportReadiness(ProbeListeners(server, options.timeout_seconds));
      }};
  return RunCommandLine({&probe, 1}, ServeArguments());
}

}  // namespace

Command HealthCommand() {
  const ClientOptions defaults = {.timeout_seconds = 5};
  const auto options = std::make_shared<ClientOptions>(defaults);
  return {.name = "health",
          .summary = "Ask a server whether it is ready.",
          .details =
              R"(Without --server or TLS flags it asks the server on this machine, at the ports that
`onnxd serve` takes from the ONNXD_ variables and, in a container, from the container's command.

Exit codes: 0 ready, 1 not ready, 2 wrong usage, 3 no answer.)",
          .flags = WithClientFlags({}, *options),
          .run = [options, defaults] { return Health(*options, defaults); }};
}

}  // namespace onnxd
