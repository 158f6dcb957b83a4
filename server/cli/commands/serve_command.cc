// onnxd serve: starts the listeners, and stops them on a signal.
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <future>
#include <iostream>

#include "engine/base/memory.h"
#include "engine/base/resources.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/address.h"
#include "server/api/version.h"
#include "server/cli/commands/commands.h"
#include "server/cli/commands/serve_settings.h"
#include "server/cli/demo.h"
#include "server/cli/token.h"
#include "server/common/json_writer.h"
#include "server/grpc/grpc_server.h"
#include "server/http/transport/http_server.h"
#include "server/metrics/logging.h"
#include "server/store/files.h"

namespace onnxd {
namespace {

using std::chrono::milliseconds;

milliseconds FromSeconds(double seconds) {
  return std::chrono::ceil<milliseconds>(std::chrono::duration<double>(seconds));
}

// Made before any thread starts, so that only Wait receives SIGTERM and SIGINT.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    // A closed pipe or a file-size limit is an error of one write, not the end of the server.
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
  }

  // The signal, or 0 if none came in time.
  int Wait(milliseconds time) const {
    const timespec timeout{time.count() / 1000, time.count() % 1000 * 1'000'000};
    return std::max(sigtimedwait(&signals_, nullptr, &timeout), 0);
  }

 private:
  sigset_t signals_{};
};

// Every connection takes a descriptor, and the usual soft limit is 1024.
void RaiseDescriptorLimit() {
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

// glibc gives each new thread a heap of its own, up to eight for every CPU of the host, and each
// heap keeps as much as it once needed. Requests wander over gRPC's pool, so the process would grow
// by a few requests' worth for every thread that ever took one. One heap for each thread that may
// run at once is enough to keep them from waiting for each other. Call it before threads start.
void LimitHeaps(int threads) { mallopt(M_ARENA_MAX, threads); }

ControlMode ParseControlMode(std::string_view name) {
  if (name == "none") return ControlMode::kNone;
  if (name == "poll") return ControlMode::kPoll;
  return name == "explicit" ? ControlMode::kExplicit : ControlMode::kAuto;
}

// Works out what the flags leave open, and sets up the process's memory.
absl::Status Complete(ServeSettings& s) {
  if (s.tls.certificate_file.empty() != s.tls.key_file.empty() ||
      (s.tls.certificate_file.empty() && !s.tls.client_ca_file.empty())) {
    return Invalid("TLS needs both --tls-cert-file and --tls-key-file");
  }
  if (!s.allow_grpc && !s.allow_http) return Invalid("gRPC and REST cannot both be turned off");
  AccessOptions& access = s.api.access;
  ASSIGN_OR_RETURN(access.admin_token, ReadToken(s.admin_token_file, "ONNXD_ADMIN_TOKEN"));
  ASSIGN_OR_RETURN(access.inference_token,
                   ReadToken(s.inference_token_file, "ONNXD_INFERENCE_TOKEN"));

  if (s.memory_budget > 0) SetMemoryBudget(s.memory_budget);
  if (s.max_request_bytes == 0)
    s.max_request_bytes = std::min<int64_t>(MemoryBudget() / 8, 1 << 30);
  SchedulerOptions& scheduler = s.api.scheduler;
  scheduler.threads = s.threads > 0 ? s.threads : AvailableCpus();
  LimitHeaps(scheduler.threads);
  scheduler.batch_delay = std::chrono::microseconds(s.batch_delay_microseconds);
  scheduler.max_run_time = FromSeconds(s.max_run_seconds);

  RegistryOptions& registry = s.api.registry;
  registry.control_mode = ParseControlMode(s.control_mode);
  registry.poll_interval = FromSeconds(s.poll_seconds);
  registry.load.threads = std::make_shared<ThreadPool>(scheduler.threads);
  if (s.demo) {
    ASSIGN_OR_RETURN(registry.extra_models[std::string(kDemoName)], DemoModelPath());
  }
  return absl::OkStatus();
}

// The listeners that the settings allow.
class Listeners {
 public:
  absl::Status Start(Api& api, const ServeSettings& s) {
    const HttpOptions rest{.host = s.host,
                           .port = s.http_port,
                           .tls = s.tls,
                           .max_request_bytes = s.max_request_bytes,
                           .idle_timeout = FromSeconds(s.idle_timeout_seconds),
                           .max_connection_age = FromSeconds(s.max_connection_age_seconds),
                           .threads = std::clamp(s.api.scheduler.threads, 2, 8)};
    if (s.allow_http) {
      ASSIGN_OR_RETURN(http_, HttpServer::Start(api, rest));
      ports_["http"] = http_->port();
    }
    if (s.allow_metrics) {
      ASSIGN_OR_RETURN(metrics_, HttpServer::Start(api, {.host = s.host,
                                                         .port = s.metrics_port,
                                                         .metrics_only = true,
                                                         .idle_timeout = rest.idle_timeout,
                                                         .threads = 1}));
      ports_["metrics"] = metrics_->port();
    }
    if (s.allow_grpc) {
      const GrpcOptions options{
          .host = s.host,
          .port = s.grpc_port,
          .http_port = http_ ? http_->port() : 0,
          .tls = s.tls,
          .max_request_bytes = s.max_request_bytes,
          .idle_timeout = rest.idle_timeout,
          .max_connection_age = rest.max_connection_age,
          .connection_age_grace = FromSeconds(s.connection_age_grace_seconds)};
      ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(api, options));
      ports_["grpc"] = grpc_->port();
    }
    return absl::OkStatus();
  }

  // By "grpc", "http" and "metrics".
  const std::map<std::string, int>& ports() const { return ports_; }

  void Tick() {
    if (grpc_) grpc_->Tick();
  }

  // Metrics and probes are served until the rest has ended.
  void Shutdown(std::chrono::system_clock::time_point deadline) {
    const auto rest = std::async(std::launch::async, [&] {
      if (http_) http_->Shutdown(deadline);
    });
    if (grpc_) grpc_->Shutdown(deadline);
    rest.wait();
    if (metrics_) metrics_->Shutdown(deadline);
  }

 private:
  std::unique_ptr<HttpServer> http_;
  std::unique_ptr<HttpServer> metrics_;
  std::unique_ptr<GrpcServer> grpc_;
  std::map<std::string, int> ports_;
};

absl::Status Announce(const ServeSettings& s, const std::map<std::string, int>& ports) {
  std::string addresses;
  JsonWriter json;
  json.BeginObject();
  for (const auto& [name, port] : ports) {
    absl::StrAppend(&addresses, " ", name, "=", JoinHostPort(s.host, port));
    json.Key(name).Int(port);
  }
  spdlog::info("ready:{}", addresses);
  if (s.demo && s.allow_http) {
    const bool everywhere = s.host == "0.0.0.0" || s.host == "::";
    const std::string url = (s.tls.certificate_file.empty() ? "http://" : "https://") +
                            JoinHostPort(everywhere ? "localhost" : s.host, ports.at("http"));
    std::cout << "\nPaste this into another terminal to have a digit read:\n\n"
              << DemoCommand(url) << "\n\n"
              << std::flush;
  }
  if (s.port_file.empty()) return absl::OkStatus();
  return ReplaceFile(s.port_file, json.EndObject().Take() + "\n", s.port_file + ".tmp");
}

// Loads and runs may be under way that cannot be interrupted. The store is safe at any moment.
[[noreturn]] void ExitNow(int code) {
  spdlog::info("stopped");
  std::fflush(nullptr);
  _exit(code);
}

class Server {
 public:
  explicit Server(ServeSettings& settings) : settings_(settings) {}

  absl::Status Run() {
    RETURN_IF_ERROR(Complete(settings_));
    spdlog::info("onnxd {}: {}, a memory budget of {}, models in {}", ServerVersion(),
                 Counted(settings_.api.scheduler.threads, "thread"), HumanBytes(MemoryBudget()),
                 settings_.api.registry.root);
    ASSIGN_OR_RETURN(api_, Api::Create(settings_.api));
    absl::Status status = listeners_.Start(*api_, settings_);
    if (status.ok()) status = LoadModels();
    if (status.ok()) {
      listeners_.Tick();
      status = Announce(settings_, listeners_.ports());
    }
    if (status.ok()) Drain(ServeUntil(std::chrono::steady_clock::time_point::max()));
    Stop();
    return status;
  }

 private:
  static constexpr milliseconds kTick{200};

  absl::Status LoadModels() {
    auto loading = std::async(std::launch::async, [this] { return api_->Start(); });
    while (loading.wait_for(kTick) != std::future_status::ready) {
      if (signals_.Wait(milliseconds(0)) != 0) ExitNow(0);
    }
    const absl::Status status = loading.get();
    return settings_.exit_on_error ? status : absl::OkStatus();
  }

  // Gives the signal that ended it sooner, or 0.
  int ServeUntil(std::chrono::steady_clock::time_point end) {
    for (milliseconds left = kTick; left.count() > 0;) {
      listeners_.Tick();
      left = std::chrono::ceil<milliseconds>(end - std::chrono::steady_clock::now());
      if (const int signal = signals_.Wait(std::clamp(left, {}, kTick))) return signal;
    }
    return 0;
  }

  // Routers go on sending requests for a while after they are told that a pod is ending.
  void Drain(int signal) {
    api_->BeginDrain();
    if (signal != SIGTERM) return;
    spdlog::info("SIGTERM: unready now, and serving for {} s more", settings_.drain_seconds);
    ServeUntil(std::chrono::steady_clock::now() + FromSeconds(settings_.drain_seconds));
  }

  void Stop() {
    // Time for the answers of aborted requests to go out, and then for the threads to end.
    constexpr milliseconds kLastWords{500};
    constexpr milliseconds kPatience{3000};
    const auto deadline =
        std::chrono::system_clock::now() + FromSeconds(settings_.exit_timeout_seconds);
    auto closing =
        std::async(std::launch::async, [&] { listeners_.Shutdown(deadline + kLastWords); });
    while (closing.wait_for(milliseconds(20)) != std::future_status::ready) {
      const auto now = std::chrono::system_clock::now();
      if (now >= deadline) api_->Abort();
      if (now >= deadline + kPatience || signals_.Wait(milliseconds(0)) == SIGINT) ExitNow(0);
    }
    api_->Abort();
  }

  ServeSettings& settings_;
  StopSignals signals_;
  std::unique_ptr<Api> api_;
  Listeners listeners_;
};

int Serve(ServeSettings& settings) {
  SetUpLogging(settings.log_verbose > 0 ? "debug" : settings.log_level,
               settings.log_format == "json");
  RaiseDescriptorLimit();
  if (const absl::Status status = Server(settings).Run(); !status.ok()) {
    spdlog::error("{}", status.message());
    return 1;
  }
  spdlog::info("stopped");
  return 0;
}

}  // namespace

Command ServeCommand() {
  const auto settings = std::make_shared<ServeSettings>();
  return {
      .name = "serve",
      .summary = "Serve models over gRPC and REST.",
      .details = R"(Every setting can also come from a variable (ONNXD_GRPC_PORT=9000) or from the
--config file (grpc-port = 9000). A flag wins over a variable, and that over the file.
A SIZE may have a unit: 500MB, 2GiB.

Examples:
  onnxd serve --demo
  onnxd serve --model-repository /models --host 0.0.0.0 --admin-token-file token.txt)",
      .flags = ServeFlags(*settings),
      .configurable = true,
      .run = [settings] { return Serve(*settings); }};
}

}  // namespace onnxd
