#include "server/grpc/grpc_server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <algorithm>
#include <limits>

#include "server/api/address.h"
#include "server/grpc/router.h"

namespace onnxd {
namespace {

constexpr int kIntMax = std::numeric_limits<int>::max();

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials(const TlsOptions& tls) {
  namespace security = grpc::experimental;
  if (tls.certificate_file.empty()) return grpc::InsecureServerCredentials();
  constexpr unsigned kRereadSeconds = 1;
  const auto files = std::make_shared<security::FileWatcherCertificateProvider>(
      tls.key_file, tls.certificate_file, tls.client_ca_file, kRereadSeconds);
  RETURN_IF_ERROR(At("the TLS files", files->ValidateCredentials()));
  ASSIGN_OR_RETURN(auto options, security::TlsServerCredentialsOptions::Create(files));
  if (!tls.client_ca_file.empty()) {
    options.set_root_certificate_provider(files);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return security::TlsServerCredentials(options);
}

void Configure(grpc::ServerBuilder& builder, const TransportOptions& options) {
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
  // With this on, a second server would silently take half of the first one's connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // gRPC's own refusal cannot name the setting, so it comes only well past it. The floor leaves
  // room for an upload's chunks.
  constexpr int64_t kFloorBytes = 8 << 20;
  const int64_t largest = std::clamp<int64_t>(
      std::min<int64_t>(options.max_request_bytes, kIntMax) / 4 * 5, kFloorBytes, kIntMax);
  builder.SetMaxReceiveMessageSize(largest);

  // Messages that are still arriving are in gRPC's buffers, outside the budget.
  grpc::ResourceQuota quota;
  quota.Resize(std::max(largest / 2 * 3, MemoryBudget() / 4));
  builder.SetResourceQuota(quota);
}

class Listener final : public GrpcServer {
 public:
  Listener(Api& api, const TransportOptions& options, int http_port)
      : api_(api), options_(options), router_(api, options.max_request_bytes) {
    AddInferenceService(api, router_);
    AddAdminService(api, http_port, router_);
    AddReflectionService(router_);
  }

  absl::Status Listen() {
    ASSIGN_OR_RETURN(auto credentials, Credentials(options_.tls));
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    Configure(builder, options_);
    const std::string address = JoinHostPort(options_.host, options_.grpc_port);
    builder.AddListeningPort(address, std::move(credentials), &port_);
    builder.RegisterService(&router_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("cannot listen for gRPC on " + address);
    SetHealth(api_.Ready());
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void Tick() override {
    if (const bool ready = api_.Ready(); ready != healthy_) SetHealth(ready);
    if (options_.idle_timeout.count() == 0) return;
    for (const auto& stream : router_.OpenStreams()) stream->ExpireIfStalled(options_.idle_timeout);
  }

  void Shutdown(std::chrono::system_clock::time_point deadline) override {
    for (const auto& stream : router_.OpenStreams()) stream->Drain();
    server_->Shutdown(deadline);
  }

 private:
  void SetHealth(bool healthy) {
    healthy_ = healthy;
    for (const char* service : {"", "inference.GRPCInferenceService"}) {
      server_->GetHealthCheckService()->SetServingStatus(service, healthy);
    }
  }

  Api& api_;
  const TransportOptions options_;
  Router router_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
  bool healthy_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(Api& api,
                                                              const TransportOptions& options,
                                                              int http_port) {
  auto listener = std::make_unique<Listener>(api, options, http_port);
  RETURN_IF_ERROR(listener->Listen());
  return listener;
}

}  // namespace onnxd
