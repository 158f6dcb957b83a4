// As much of RFC 3986 as an HTTP client needs.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace onnxd {

struct Url {
  // Errors do not quote `text`, which may hold a password or a signature.
  static absl::StatusOr<Url> Parse(std::string_view text);
  // Where a Location or Link header that came from this URL points.
  absl::StatusOr<Url> Resolve(std::string_view reference) const;

  std::string HostAndPort() const;
  // The same without the scheme's default port, as in a Host header.
  std::string Authority() const;
  // "https://example.com". Equal for two URLs exactly if scheme, host and port are.
  std::string Origin() const;

  // Both in lower case. An IPv6 address has no brackets.
  std::string scheme;
  std::string host;
  int port = 0;
  bool port_is_given = false;
  // Decoded.
  std::string user;
  std::string password;
  // The path and query, encoded. It starts with a slash.
  std::string target;
};

// Escapes all but letters, digits, "-._~" and the characters of `kept`.
std::string PercentEncode(std::string_view text, std::string_view kept = {});
std::string PercentDecode(std::string_view text);

}  // namespace onnxd
