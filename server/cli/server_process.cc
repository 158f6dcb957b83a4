#include "server/cli/server_process.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <iostream>
#include <optional>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/address.h"
#include "server/api/admin.h"
#include "server/api/version.h"
#include "server/cli/demo.h"
#include "server/cli/output.h"
#include "server/common/allocator.h"
#include "server/common/json_writer.h"
#include "server/grpc/grpc_server.h"
#include "server/http/transport/http_server.h"
#include "server/metrics/logging.h"
#include "server/store/files.h"
#include "server/telemetry/telemetry.h"

namespace onnxd {
namespace {

using std::chrono::milliseconds;

// Must be made before any thread starts, so that only Wait receives SIGTERM and SIGINT.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    // A closed pipe or a file-size limit should fail one write, not kill the server.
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

// The listeners that the settings allow.
class Listeners {
 public:
  absl::Status Start(Api& api, const ServeSettings& settings) {
    const TransportOptions& options = settings.transport;
    if (options.allow_http) {
      ASSIGN_OR_RETURN(
          http_, HttpServer::Start(api, OptionsOf(settings, net::Port::kRest), HttpRole::kRest));
      ports_["http"] = http_->port();
    }
    if (options.allow_metrics) {
      ASSIGN_OR_RETURN(metrics_, HttpServer::Start(api, OptionsOf(settings, net::Port::kMetrics),
                                                   HttpRole::kMetrics));
      ports_["metrics"] = metrics_->port();
    }
    if (options.allow_grpc) {
      ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(api, OptionsOf(settings, net::Port::kGrpc),
                                                http_ ? http_->port() : 0));
      ports_["grpc"] = grpc_->port();
      api.admin().set_grpc_port(grpc_->port());
    }
    return absl::OkStatus();
  }

  // The ports, keyed by "grpc", "http" and "metrics".
  const std::map<std::string, int>& ports() const { return ports_; }

  void Tick() {
    if (grpc_) grpc_->Tick();
  }

  // Metrics and probes are served until the other listeners have shut down.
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
    const net::Port listener = name == "grpc"   ? net::Port::kGrpc
                               : name == "http" ? net::Port::kRest
                                                : net::Port::kMetrics;
    absl::StrAppend(&addresses, " ", name, "=", JoinHostPort(OptionsOf(s, listener).host, port));
    json.Key(name).Int(port);
  }
  spdlog::info("ready:{}", addresses);
  if (s.demo && s.transport.allow_http) {
    const std::string host = OptionsOf(s, net::Port::kRest).host;
    const Endpoint endpoint{
        .address = JoinHostPort(IsWildcardHost(host) ? "localhost" : host, ports.at("http")),
        .tls = !s.transport.tls.certificate_file.empty(),
        .token = !s.api.access.inference_token.empty()};
    std::cout << "\nPaste this into another terminal to have a digit read:\n\n"
              << DemoCommand(endpoint) << "\n\n"
              << std::flush;
  }
  if (s.port_file.empty()) return absl::OkStatus();
  return ReplaceFile(s.port_file, json.EndObject().Take() + "\n", s.port_file + ".tmp");
}

void LogEnd(const absl::Status& status) {
  status.ok() ? spdlog::info("stopped") : spdlog::error("{}", status.message());
  FlushLog();
}

// For when a load or a run cannot be interrupted. The store is safe at any moment.
[[noreturn]] void ExitNow(const absl::Status& status) {
  LogEnd(status);
  _exit(status.ok() ? 0 : 1);
}

class Server {
 public:
  Server(ServeSettings& settings, const StopSignals& signals)
      : settings_(settings), signals_(signals) {}

  absl::Status Run() {
    RETURN_IF_ERROR(CompleteSettings(settings_));
    RETURN_IF_ERROR(AddMirrors());
    CountFreedMemoryAgainstBudget();
    const int threads = settings_.api.scheduler.threads;
    settings_.api.registry.load.threads = std::make_shared<ThreadPool>(threads);
    spdlog::info("onnxd {}: {}, a memory budget of {}, models in {}", ServerVersion(),
                 Counted(threads, "thread"), HumanBytes(MemoryBudget()),
                 settings_.repositories.front());
    ASSIGN_OR_RETURN(api_, Api::Create(settings_.api));
    absl::Status status = listeners_->Start(*api_, settings_);
    if (status.ok()) status = LoadModels();
    if (status.ok()) status = Announce(settings_, listeners_->ports());
    if (status.ok()) Drain(ServeUntil(Clock::time_point::max()));
    FinishCalls(status);
    SpanExporter* const exporter = api_->telemetry().exporter();
    if (exporter != nullptr && !exporter->Stop()) ExitNow(status);
    StopThreads(status);
    return status;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr milliseconds kTick{100};

  void Tick() {
    api_->Tick();
    listeners_->Tick();
    PurgeIfNearBudget();
  }

  absl::Status AddMirrors() {
    RegistryOptions& registry = settings_.api.registry;
    RETURN_IF_ERROR(mirrors_->Add(registry.root, settings_.mirrors));
    for (std::string& root : registry.more_roots) {
      RETURN_IF_ERROR(mirrors_->Add(root, settings_.mirrors));
    }
    return absl::OkStatus();
  }

  absl::Status LoadModels() {
    auto loading = std::async(std::launch::async, [this]() -> absl::Status {
      RETURN_IF_ERROR(mirrors_->Start());
      const absl::Status status = api_->Start();
      return settings_.exit_on_error ? status : absl::OkStatus();
    });
    while (loading.wait_for(kTick) != std::future_status::ready) {
      if (signals_.Wait(milliseconds(0)) != 0) ExitNow(absl::OkStatus());
      Tick();
    }
    return loading.get();
  }

  // Serves until `end`. Returns the signal that stopped it sooner, or 0.
  int ServeUntil(Clock::time_point end) {
    for (milliseconds left = kTick; left.count() > 0;) {
      Tick();
      left = std::chrono::ceil<milliseconds>(end - Clock::now());
      if (const int signal = signals_.Wait(std::clamp(left, {}, kTick))) return signal;
    }
    return 0;
  }

  // Load balancers keep sending requests for a while after they learn that a pod is terminating.
  void Drain(int signal) {
    api_->BeginDrain();
    mirrors_->Stop();
    if (signal != SIGTERM) return;
    spdlog::info("SIGTERM: unready now, and serving for {} s more",
                 std::chrono::duration<double>(settings_.drain_time).count());
    ServeUntil(Clock::now() + settings_.drain_time);
  }

  // Closes the ports, and waits for the calls in progress until the exit timeout.
  void FinishCalls(const absl::Status& status) {
    // After the timeout: the time for aborted calls to be answered, and for connections to close.
    constexpr milliseconds kAnswerTime{500};
    constexpr milliseconds kCloseTime{50};
    const auto deadline = std::chrono::system_clock::now() + settings_.exit_timeout;
    auto closing =
        std::async(std::launch::async, [&] { listeners_->Shutdown(deadline + kAnswerTime); });
    std::optional<Clock::time_point> aborted;
    while (closing.wait_for(milliseconds(10)) != std::future_status::ready) {
      if (!aborted && std::chrono::system_clock::now() >= deadline) {
        api_->Abort();
        aborted = Clock::now();
      }
      const bool is_late = aborted && Clock::now() >= *aborted + kAnswerTime + kCloseTime;
      if (is_late || signals_.Wait(milliseconds(0)) == SIGINT) ExitNow(status);
      Tick();
    }
  }

  // No client is waiting for the work that is still running, so wait only briefly for it.
  void StopThreads(const absl::Status& status) {
    constexpr milliseconds kMaxTime{250};
    auto stopping = std::async(std::launch::async, [this] {
      api_->Abort();
      listeners_.reset();
      api_.reset();
      mirrors_.reset();
    });
    if (stopping.wait_for(kMaxTime) != std::future_status::ready) ExitNow(status);
  }

  ServeSettings& settings_;
  const StopSignals& signals_;
  std::unique_ptr<s3::Mirrors> mirrors_ = std::make_unique<s3::Mirrors>();
  std::unique_ptr<Api> api_;
  std::unique_ptr<Listeners> listeners_ = std::make_unique<Listeners>();
};

}  // namespace

int RunServer(ServeSettings& settings) {
  const StopSignals signals;
  if (const absl::Status status = SetUpLogging(settings.log); !status.ok()) {
    return Fail(status, kExitRefused, false);
  }
  RaiseDescriptorLimit();
  const absl::Status status = Server(settings, signals).Run();
  LogEnd(status);
  return status.ok() ? 0 : 1;
}

}  // namespace onnxd
