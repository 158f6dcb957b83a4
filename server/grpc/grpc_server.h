// The gRPC listener: inference, administration, health and reflection.
#pragma once

#include <chrono>
#include <memory>

#include "absl/status/statusor.h"
#include "server/api/api.h"
#include "server/api/transport_options.h"

namespace onnxd {

class GrpcServer {
 public:
  // `api` must outlive the server. Upload replies name `http_port`, which is 0 if REST is off.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(Api& api,
                                                           const TransportOptions& options,
                                                           int http_port);
  virtual ~GrpcServer() = default;

  virtual int port() const = 0;
  // Updates health watches, and ends stalled uploads. Call it about ten times a second.
  virtual void Tick() = 0;
  // Stops listening, ends streams once they are answered, and waits for the calls in progress.
  // Calls still running at the deadline are cancelled.
  virtual void Shutdown(std::chrono::system_clock::time_point deadline) = 0;
};

}  // namespace onnxd
