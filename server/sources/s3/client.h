// Single requests to an S3 endpoint, through aws-c-s3.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "server/sources/url.h"

struct aws_s3_client;

namespace onnxd::s3 {

struct Runtime;

struct Request {
  // "GetObject" or "ListObjectsV2".
  std::string_view operation;
  // The path and query, encoded.
  std::string target;
  // If set, the request fails with ABORTED once the object has another ETag.
  std::string etag;
  // The object's size. A large one is fetched in ranges, over several connections.
  int64_t bytes = 0;
  bool is_signed = true;
  // Gets the body in order, on the runtime's thread, and never after Get has returned.
  std::function<absl::Status(std::string_view)> consume;
};

struct Reply {
  // By their names in lower case.
  std::map<std::string, std::string> headers;
  // The object has a checksum, and the body matched it.
  bool checksum_matched = false;
};

// Thread-safe.
class Client {
 public:
  // Without an `endpoint` it is Amazon's, in the environment's region. Sends nothing yet.
  static absl::StatusOr<Client> Create(const std::optional<Url>& endpoint);

  const Url& endpoint() const { return endpoint_; }
  const Runtime& runtime() const { return *runtime_; }

  // A failure that may pass is UNAVAILABLE, and a wrong checksum DATA_LOSS. The buffers for
  // `request.bytes` count against the memory budget.
  absl::StatusOr<Reply> Get(const Request& request, const RunControl& control) const;

 private:
  const Runtime* runtime_ = nullptr;
  Url endpoint_;
  std::shared_ptr<aws_s3_client> client_;
};

}  // namespace onnxd::s3
