// The gRPC listener: inference, administration, health and reflection.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/api/api.h"

namespace onnxd {

struct GrpcOptions {
  std::string host;
  // 0 takes any free port.
  int port = 0;
  // Told to those who upload; 0 if REST is off.
  int http_port = 0;
  TlsOptions tls;
  int64_t max_request_bytes = 0;
  // How long a connection may have no call, or an upload no progress.
  std::chrono::milliseconds idle_timeout{0};
  // After this long a client is asked to reconnect. Zero means never.
  std::chrono::milliseconds max_connection_age{0};
  // How long its calls may then go on. Zero means for as long as they need.
  std::chrono::milliseconds connection_age_grace{0};
};

class GrpcServer {
 public:
  // `api` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(Api& api, const GrpcOptions& options);
  virtual ~GrpcServer() = default;

  virtual int port() const = 0;
  // Makes the health service say what Api::Ready says, and ends stalled uploads. Call it a few
  // times a second.
  virtual void Tick() = 0;
  // Stops listening, ends streams once they are answered, and waits for the calls in progress.
  // Those that are left at the deadline are cancelled.
  virtual void Shutdown(std::chrono::system_clock::time_point deadline) = 0;
};

}  // namespace onnxd
