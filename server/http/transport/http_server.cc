#include "server/http/transport/http_server.h"

#include <algorithm>

#include "engine/base/status.h"
#include "server/http/routes/routes.h"
#include "server/http/transport/http_connection.h"
#include "server/http/transport/recorded_calls.h"
#include "server/telemetry/telemetry.h"

namespace onnxd {
namespace {

// These threads mostly wait for the disk, so there are a few even on one CPU.
constexpr int kMinBodyThreads = 4;

HttpHandler HandlerFor(Api& api, const TransportOptions& options, HttpRole role) {
  HttpHandler routes = RestHandler(api, options, role);
  if (role == HttpRole::kMetrics || !api.telemetry().on()) return routes;
  return WithCallRecords(api.telemetry(), std::move(routes));
}

class Server final : public HttpServer {
 public:
  Server(Api& api, const TransportOptions& options, HttpRole role)
      : context_{.options = options,
                 .handler = HandlerFor(api, options, role),
                 .gate = api.transfers(),
                 .body_threads = WorkerPool(std::max(options.threads, kMinBodyThreads))} {}

  absl::Status Listen(net::Port port) {
    const auto connect = [this](std::unique_ptr<net::Socket> socket) {
      return NewHttpConnection(std::move(socket), context_);
    };
    ASSIGN_OR_RETURN(listener_, net::Listener::Start(context_.options, port, connect));
    return absl::OkStatus();
  }

  int port() const override { return listener_->port(); }

  void Shutdown(std::chrono::system_clock::time_point deadline) override {
    context_.stopping = true;
    listener_->StopAccepting();
    listener_->AwaitConnections(deadline);
  }

 private:
  HttpContext context_;
  std::unique_ptr<net::Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Api& api,
                                                              const TransportOptions& options,
                                                              HttpRole role) {
  auto server = std::make_unique<Server>(api, options, role);
  RETURN_IF_ERROR(server->Listen(role == HttpRole::kRest ? net::Port::kRest : net::Port::kMetrics));
  return server;
}

}  // namespace onnxd
