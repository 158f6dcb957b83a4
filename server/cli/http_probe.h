#pragma once

#include <chrono>
#include <string>

#include "absl/status/statusor.h"

namespace onnxd {

// Asks the HTTP listener at `address` (HOST:PORT) whether the server is ready. UNAVAILABLE if it
// does not answer. With `tls` its certificate is not verified, since no secret is sent.
absl::StatusOr<bool> ProbeHttp(const std::string& address, bool tls, std::chrono::seconds timeout);

}  // namespace onnxd
