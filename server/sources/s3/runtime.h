// What all buckets share of the AWS Common Runtime: its thread, TLS settings and credentials.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "engine/graph/run_context.h"
#include "server/sources/s3/aws.h"

namespace onnxd::s3 {

struct Runtime {
  // Starts the runtime at the first call. It lives as long as the process.
  static const absl::StatusOr<Runtime>& Get();

  // Whether the chain of providers has credentials now. It caches and renews them.
  absl::StatusOr<bool> HasCredentials(const RunControl& control) const;

  aws_client_bootstrap* bootstrap = nullptr;
  aws_tls_ctx* tls = nullptr;
  aws_credentials_provider* credentials = nullptr;
  std::string region;
};

// "cannot <action>: <reason>", for the runtime's last error on this thread.
absl::Status LastError(std::string_view action);

// Waits for `done`, unless `control` ends the wait.
absl::Status Await(const absl::Notification& done, const RunControl& control);

inline aws_byte_cursor Cursor(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}

inline std::string_view View(aws_byte_cursor cursor) {
  return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

}  // namespace onnxd::s3
