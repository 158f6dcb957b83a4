#include "server/cli/server_process.h"

#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <future>
#include <iostream>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/address.h"
#include "server/api/version.h"
#include "server/cli/demo.h"
#include "server/common/json_writer.h"
#include "server/grpc/grpc_server.h"
#include "server/http/transport/http_server.h"
#include "server/metrics/logging.h"
#include "server/store/files.h"

namespace onnxd {
namespace {

using std::chrono::milliseconds;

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

// The listeners that the settings allow.
class Listeners {
 public:
  absl::Status Start(Api& api, const TransportOptions& options) {
    if (options.allow_http) {
      ASSIGN_OR_RETURN(http_, HttpServer::Start(api, options, HttpRole::kRest));
      ports_["http"] = http_->port();
    }
    if (options.allow_metrics) {
      ASSIGN_OR_RETURN(metrics_, HttpServer::Start(api, options, HttpRole::kMetrics));
      ports_["metrics"] = metrics_->port();
    }
    if (options.allow_grpc) {
      ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(api, options, http_ ? http_->port() : 0));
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
    absl::StrAppend(&addresses, " ", name, "=", JoinHostPort(s.transport.host, port));
    json.Key(name).Int(port);
  }
  spdlog::info("ready:{}", addresses);
  if (s.demo && s.transport.allow_http) {
    const bool everywhere = s.transport.host == "0.0.0.0" || s.transport.host == "::";
    const std::string url =
        (s.transport.tls.certificate_file.empty() ? "http://" : "https://") +
        JoinHostPort(everywhere ? "localhost" : s.transport.host, ports.at("http"));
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
    RETURN_IF_ERROR(CompleteSettings(settings_));
    LimitHeaps(settings_.api.scheduler.threads);
    settings_.api.registry.load.threads =
        std::make_shared<ThreadPool>(settings_.api.scheduler.threads);
    spdlog::info("onnxd {}: {}, a memory budget of {}, models in {}", ServerVersion(),
                 Counted(settings_.api.scheduler.threads, "thread"), HumanBytes(MemoryBudget()),
                 settings_.api.registry.root);
    ASSIGN_OR_RETURN(api_, Api::Create(settings_.api));
    absl::Status status = listeners_.Start(*api_, settings_.transport);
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
    spdlog::info("SIGTERM: unready now, and serving for {} s more",
                 std::chrono::duration<double>(settings_.drain_time).count());
    ServeUntil(std::chrono::steady_clock::now() + settings_.drain_time);
  }

  void Stop() {
    // Time for the answers of aborted requests to go out, and then for the threads to end.
    constexpr milliseconds kLastWords{500};
    constexpr milliseconds kPatience{3000};
    const auto deadline = std::chrono::system_clock::now() + settings_.exit_timeout;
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

}  // namespace

int RunServer(ServeSettings& settings) {
  SetUpLogging(settings.log);
  RaiseDescriptorLimit();
  if (const absl::Status status = Server(settings).Run(); !status.ok()) {
    spdlog::error("{}", status.message());
    return 1;
  }
  spdlog::info("stopped");
  return 0;
}

}  // namespace onnxd
