#include "server/grpc/grpc_server.h"

#include <grpcpp/passive_listener.h>

#include <algorithm>
#include <limits>

#include "absl/synchronization/mutex.h"
#include "server/grpc/grpc_connection.h"
#include "server/grpc/router.h"
#include "server/telemetry/telemetry.h"

namespace onnxd {
namespace {

constexpr int kIntMax = std::numeric_limits<int>::max();

std::shared_ptr<FlowControl> NewFlowControl(Api& api, const TransportOptions& options) {
  // With this window, the 256 requests that may wait for admission hold an eighth of the budget.
  const int64_t initial_window = std::clamp<int64_t>(MemoryBudget() / 2048, 64 << 10, 4 << 20);
  return std::make_shared<FlowControl>(api.transfers(), initial_window,
                                       MaxMessageBytes(options.max_request_bytes),
                                       options.max_request_bytes);
}

void Configure(grpc::ServerBuilder& builder, const TransportOptions& options,
               const FlowControl& flow) {
  // Where an argument is given twice, gRPC takes the first.
  for (const auto& [key, value] : options.grpc_arguments) builder.AddChannelArgument(key, value);
  if (options.grpc_compression_level > 0) {
    builder.SetDefaultCompressionLevel(
        static_cast<grpc_compression_level>(options.grpc_compression_level));
  }
  const auto set_time = [&](const char* key, std::chrono::milliseconds time) {
    if (time.count() > 0)
      builder.AddChannelArgument(key, int(std::min<int64_t>(time.count(), kIntMax)));
  };
  set_time(GRPC_ARG_MAX_CONNECTION_IDLE_MS, options.idle_timeout);
  set_time(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, options.idle_timeout);
  set_time(GRPC_ARG_MAX_CONNECTION_AGE_MS, options.max_connection_age);
  set_time(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, options.connection_age_grace);
  // Pings find peers that have vanished. Clients may send their own, even between calls.
  set_time(GRPC_ARG_KEEPALIVE_TIME_MS, std::chrono::minutes(2));
  set_time(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, std::chrono::seconds(1));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.SetMaxReceiveMessageSize(static_cast<int>(flow.max_message_bytes));
  // FlowThrottle needs a window and a frame size that the library does not tune.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES,
                             static_cast<int>(flow.initial_window));
  // Parse (messages.h) decompresses messages instead of the library, within the memory budget.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  // Clients queue further calls themselves.
  const int64_t max_streams =
      std::clamp<int64_t>(MemoryBudget() / 8 / FlowThrottle::kStreamBytes, 512, 16384);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, static_cast<int>(max_streams));
}

class Server final : public GrpcServer {
 public:
  Server(Api& api, const TransportOptions& options, int http_port)
      : options_(options), flow_(NewFlowControl(api, options)), router_(api, options) {
    AddInferenceService(api, router_);
    AddExtensionService(api, router_);
    AddAdminService(api, http_port, router_);
    AddHealthService(api, router_);
    AddReflectionService(router_);
  }

  ~Server() override { Server::Shutdown({}); }

  absl::Status Listen(Telemetry& telemetry) {
    grpc::ServerBuilder builder;
    Configure(builder, options_, *flow_);
    builder.RegisterService(&router_);
    if (telemetry.on()) router_.records().Install(telemetry, builder);
    {
      const absl::MutexLock lock(mutex_);
      // net::Listener does the TLS.
      builder.experimental().AddPassiveListener(grpc::InsecureServerCredentials(),
                                                passive_listener_);
      server_ = builder.BuildAndStart();
    }
    if (server_ == nullptr) return absl::UnavailableError("cannot start the gRPC library's server");
    const auto connect = [this](std::unique_ptr<net::Socket> socket) {
      return NewGrpcConnection(std::move(socket), flow_, std::bind_front(&Server::Accept, this));
    };
    ASSIGN_OR_RETURN(listener_, net::Listener::Start(options_, net::Port::kGrpc, connect));
    return absl::OkStatus();
  }

  int port() const override { return listener_->port(); }

  void Tick() override {
    // Buffers also fill for a moment when many requests wait to be parsed.
    constexpr auto kShedAfter = std::chrono::milliseconds(500);
    for (const auto& stream : router_.OpenStreams()) stream->Tick();
    const net::Clock::time_point now = net::Clock::now();
    if (!ReceiveBuffersAreFull(*flow_)) last_had_space_ = now;
    if (now - last_had_space_ >= kShedAfter) ShedLargestBuffer(listener_->Connections());
  }

  void Shutdown(std::chrono::system_clock::time_point deadline) override {
    if (listener_ == nullptr) return;
    listener_->StopAccepting();
    {
      const absl::MutexLock lock(mutex_);
      passive_listener_.reset();
    }
    router_.Drain();
    server_->Shutdown(deadline);
    listener_->AwaitConnections(deadline);
  }

 private:
  // An endpoint that the library does not take closes its connection.
  void Accept(std::unique_ptr<GrpcEndpoint> endpoint) {
    const absl::MutexLock lock(mutex_);
    if (passive_listener_ == nullptr) return;
    passive_listener_->AcceptConnectedEndpoint(std::move(endpoint)).IgnoreError();
  }

  const TransportOptions options_;
  const std::shared_ptr<FlowControl> flow_;
  Router router_;
  std::unique_ptr<grpc::Server> server_;
  absl::Mutex mutex_;
  // Null once the server is stopping.
  std::unique_ptr<grpc::experimental::PassiveListener> passive_listener_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<net::Listener> listener_;
  net::Clock::time_point last_had_space_ = net::Clock::now();
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(Api& api,
                                                              const TransportOptions& options,
                                                              int http_port) {
  auto server = std::make_unique<Server>(api, options, http_port);
  RETURN_IF_ERROR(server->Listen(api.telemetry()));
  return server;
}

}  // namespace onnxd
