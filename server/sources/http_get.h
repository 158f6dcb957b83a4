// An HTTP/1.1 client. It is not libcurl, whose libraries would add 40 MB to the package and be
// loaded by every server.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/sources/url.h"

namespace onnxd {

struct GetOptions {
  // Sent as a Bearer token, only to URLs whose Origin() is `token_origin`.
  std::string token;
  std::string token_origin;
  // Bounds each wait for the peer, and not the whole download.
  std::chrono::seconds timeout{60};
  // If set, only these certificate authorities are trusted for the host.
  std::string authorities_file;
};

// A reply whose headers have arrived.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  // Where it came from, after redirects.
  virtual const Url& url() const = 0;
  virtual int status() const = 0;
  // Empty if it is absent. Repeated headers are joined with commas.
  virtual std::string Header(std::string_view name) const = 0;
  // Hands the body to `consume` piece by piece, and stops at its first error.
  virtual absl::Status ReadBody(absl::FunctionRef<absl::Status(std::string_view)> consume) = 0;
};

// Asks for the bytes from `offset` on, through the environment's proxy, and follows up to 10
// redirects. A failure that may pass is UNAVAILABLE. No message has a URL's path or query.
absl::StatusOr<std::unique_ptr<HttpReply>> HttpGet(Url url, int64_t offset,
                                                   const GetOptions& options);

// Like HttpGet, but follows no redirect, and uses no proxy to reach this machine. Each line of
// `headers` ends in CRLF.
absl::StatusOr<std::unique_ptr<HttpReply>> HttpPost(const Url& url, std::string_view headers,
                                                    std::string_view body,
                                                    const GetOptions& options);

// Resolves a Location or Link header, and refuses a step from HTTPS to HTTP or to another protocol.
absl::StatusOr<Url> NextUrl(const Url& from, std::string_view reference);

}  // namespace onnxd
