#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "server/api/transport_options.h"

struct ssl_ctx_st;

namespace onnxd::net {

// OpenSSL's settings for new connections, rebuilt when the files change. Not thread-safe.
class TlsContext {
 public:
  static absl::StatusOr<TlsContext> Create(const TlsOptions& options, bool for_grpc);

  // The context for a new connection. If the changed files cannot be used, as when only the key has
  // been written so far, the previous context is kept.
  ssl_ctx_st* Current();

 private:
  TlsOptions options_;
  bool for_grpc_ = false;
  std::shared_ptr<ssl_ctx_st> context_;
  size_t fingerprint_ = 0;
  std::chrono::steady_clock::time_point checked_;
};

}  // namespace onnxd::net
