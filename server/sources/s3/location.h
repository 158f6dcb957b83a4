// The forms of an s3:// URL, which are Triton's.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/sources/url.h"

namespace onnxd::s3 {

inline constexpr std::string_view kScheme = "s3://";

struct Location {
  // Takes s3://BUCKET/PREFIX, s3://HOST:PORT/BUCKET/PREFIX, which is plain HTTP, and
  // s3://http[s]://HOST[:PORT]/BUCKET/PREFIX. The first form has the endpoint of
  // AWS_ENDPOINT_URL[_S3], if that is set. Errors quote no URL that may hold a secret.
  static absl::StatusOr<Location> Parse(std::string_view url);

  // Nullopt stands for Amazon's endpoint in the region.
  std::optional<Url> endpoint;
  std::string bucket;
  // Empty, or it ends with a slash.
  std::string prefix;
};

}  // namespace onnxd::s3
