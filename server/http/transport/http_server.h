// The HTTP listener: REST and the web page, or metrics.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/api/api.h"
#include "server/api/transport_options.h"

namespace onnxd {

enum class HttpRole : uint8_t {
  kRest,     // Every route.
  kMetrics,  // Only /metrics and the health probes, on the metrics port, without TLS.
};

class HttpServer {
 public:
  // `api` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Api& api,
                                                           const TransportOptions& options,
                                                           HttpRole role);
  // Waits until the Api has answered every request that it was given.
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
  // Stops listening, and waits for the requests in progress. Those that are left at the deadline
  // are cancelled.
  virtual void Shutdown(std::chrono::system_clock::time_point deadline) = 0;
};

}  // namespace onnxd
