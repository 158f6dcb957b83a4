#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace onnxd {

// "127.0.0.1:80", "[::1]:80".
inline std::string JoinHostPort(std::string_view host, int port) {
  const bool is_ipv6 = host.find(':') != std::string_view::npos;
  return is_ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

// Whether a listener on `host` takes connections on all of the machine's addresses.
inline bool IsWildcardHost(std::string_view host) {
  return host == "0.0.0.0" || host == "::" || host == "[::]";
}

}  // namespace onnxd
