#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "server/api/transport_options.h"

struct ssl_ctx_st;

namespace onnxd {

// OpenSSL's settings for new connections, made anew when the files change. Not thread-safe.
class TlsContext {
 public:
  static absl::StatusOr<TlsContext> Create(const TlsOptions& options);

  // If the changed files cannot be used, as when only the key is written yet, the old ones stay.
  ssl_ctx_st* Current();

 private:
  TlsOptions options_;
  std::shared_ptr<ssl_ctx_st> context_;
  size_t stamp_ = 0;
  std::chrono::steady_clock::time_point checked_;
};

}  // namespace onnxd
