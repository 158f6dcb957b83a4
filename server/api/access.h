// Authorization. gRPC and REST both call this before they read a request's content.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace onnxd {

enum class Privilege : uint8_t {
  kNone,       // Liveness, readiness, metrics and static files.
  kInference,  // Inference, and whatever only describes models.
  kAdmin,      // Upload, check, list, delete, rollback, load and unload.
};

// What the transport knows of a call. Headers are verbatim, and empty if absent.
struct Caller {
  // The other end of the socket, never a forwarded address: "127.0.0.1:5000" or "[::1]:5000".
  std::string peer;
  // "Bearer <token>".
  std::string authorization;
  // The Host and Origin headers. Set only by transports that a browser can call.
  std::string host;
  std::string origin;
};

// An empty token means that the token is not set.
struct AccessOptions {
  std::string inference_token;
  std::string admin_token;
  // Host names, besides localhost, under which the server accepts admin calls without a token.
  std::vector<std::string> allowed_hosts;
};

// UNAUTHENTICATED for a missing or wrong token. PERMISSION_DENIED for an admin call that brings the
// inference token or, with no admin token set, comes from another machine or another site's page.
absl::Status Authorize(const AccessOptions& options, const Caller& caller, Privilege needed);

}  // namespace onnxd
