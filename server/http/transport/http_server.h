// The HTTP listener: REST and the web page, or metrics.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/api/api.h"

namespace onnxd {

struct HttpOptions {
  std::string host;
  // 0 takes any free port.
  int port = 0;
  TlsOptions tls;
  // Serves only /metrics and the health probes.
  bool metrics_only = false;
  // For a body that is held in memory, once inflated. Uploads have their own limit.
  int64_t max_request_bytes = int64_t{256} << 20;
  // How long a connection may have no request, or a request make no progress. Zero means for ever.
  std::chrono::milliseconds idle_timeout{0};
  // After this long a client is asked to reconnect. Zero means never.
  std::chrono::milliseconds max_connection_age{0};
  // They parse and send, and run the shortest models.
  int threads = 2;
};

class HttpServer {
 public:
  // `api` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Api& api, const HttpOptions& options);
  // Waits until the Api has answered every request that it was given.
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
  // Stops listening, and waits for the requests in progress. Those that are left at the deadline
  // are cancelled.
  virtual void Shutdown(std::chrono::system_clock::time_point deadline) = 0;
};

}  // namespace onnxd
