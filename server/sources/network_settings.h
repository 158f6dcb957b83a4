// The proxies and certificate authorities that the environment names, read as curl reads them.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/sources/url.h"

namespace onnxd {

// Without white space at its ends. Empty if it is not set.
std::string EnvironmentValue(const std::string& name);

// From https_proxy or http_proxy, or else all_proxy, unless no_proxy has the host. The result's
// scheme is http, https, socks5 or socks5h.
absl::StatusOr<std::optional<Url>> ProxyFor(const Url& url);

// Both are empty where only OpenSSL's own defaults are left.
struct Authorities {
  std::string file;
  std::string folder;
};

// From CURL_CA_BUNDLE, REQUESTS_CA_BUNDLE, or SSL_CERT_FILE and SSL_CERT_DIR; or else the system's;
// or else those that the package brings. OpenSSL's default is a path on the machine that built it.
Authorities FindAuthorities();

}  // namespace onnxd
