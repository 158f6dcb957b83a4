// Reads the XML of S3's replies.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace onnxd::s3 {

struct Object {
  // As S3 gives it, with its quotes.
  std::string etag;
  int64_t bytes = 0;

  bool operator==(const Object&) const = default;
};

// Objects by their keys.
using Listing = std::map<std::string, Object>;

struct ListingPage {
  Listing objects;
  // Empty on the last page.
  std::string next_token;
};

// A reply to ListObjectsV2. UNAVAILABLE unless it is whole.
absl::StatusOr<ListingPage> ParseListingPage(std::string_view xml);

// The code of an error, such as "AccessDenied", or else empty. The rest of an error is never shown,
// since it can repeat the request's credentials.
std::string ParseErrorCode(std::string_view xml);

}  // namespace onnxd::s3
