#include "server/api/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

// Compares fixed-length digests, so that the time taken does not reveal the token's length.
bool HasToken(const Caller& caller, std::string_view token) {
  constexpr std::string_view kScheme = "Bearer ";
  if (token.empty() || !absl::StartsWithIgnoreCase(caller.authorization, kScheme)) return false;
  const auto digest = [](std::string_view text) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> sum{};
    SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), sum.data());
    return sum;
  };
  const std::string_view shown = std::string_view(caller.authorization).substr(kScheme.size());
  return CRYPTO_memcmp(digest(absl::StripAsciiWhitespace(shown)).data(), digest(token).data(),
                       SHA256_DIGEST_LENGTH) == 0;
}

absl::Status Unauthenticated(const Caller& caller, std::string_view kind) {
  return absl::UnauthenticatedError(
      absl::StrCat("this call needs the ", kind, " token, as \"authorization: Bearer TOKEN\", but ",
                   caller.authorization.empty() ? "none" : "another", " came"));
}

// "[::1]:80" gives "::1", and "name:80" gives "name".
std::string WithoutPort(std::string_view address) {
  if (address.starts_with('[')) return std::string(address.substr(1, address.find(']') - 1));
  return std::string(address.substr(0, address.rfind(':')));
}

// Returns nullopt if `host` is a name rather than an IP address.
std::optional<bool> IsLoopback(const std::string& host) {
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  if (in6_addr v6{}; inet_pton(AF_INET6, host.c_str(), &v6) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&v6) ||
           (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
  }
  return std::nullopt;
}

// Guards against DNS rebinding: any site can point its own name at 127.0.0.1, but it cannot do that
// with an IP address.
bool IsOwnHost(const AccessOptions& options, const std::string& host) {
  const auto matches = [&](std::string_view name) { return absl::EqualsIgnoreCase(name, host); };
  return IsLoopback(host).has_value() || matches("localhost") ||
         std::ranges::any_of(options.allowed_hosts, matches);
}

absl::Status AuthorizeLocal(const AccessOptions& options, const Caller& caller) {
  const auto deny = [](const auto&... reason) {
    return absl::PermissionDeniedError(
        absl::StrCat("with no admin token set (--admin-token-file), ", reason...));
  };
  if (!IsLoopback(WithoutPort(caller.peer)).value_or(false)) {
    return deny("admin calls must come from a loopback peer, but this one came from ", caller.peer);
  }
  if (!caller.host.empty() && !IsOwnHost(options, WithoutPort(caller.host))) {
    return deny("admin calls must be addressed to localhost, an address or an --allowed-host, but ",
                "this one names the host ", Quoted(caller.host));
  }
  if (!caller.origin.empty() && !absl::EqualsIgnoreCase(caller.origin, "http://" + caller.host) &&
      !absl::EqualsIgnoreCase(caller.origin, "https://" + caller.host)) {
    return deny("pages of other sites may not make admin calls, and this one has the origin ",
                Quoted(caller.origin));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Authorize(const AccessOptions& options, const Caller& caller, Privilege needed) {
  if (needed == Privilege::kNone || HasToken(caller, options.admin_token)) return absl::OkStatus();
  const bool has_inference_token = HasToken(caller, options.inference_token);
  if (needed == Privilege::kAdmin && !options.admin_token.empty()) {
    if (!has_inference_token) return Unauthenticated(caller, "admin");
    return absl::PermissionDeniedError("this call needs the admin token, not the inference token");
  }
  if (!options.inference_token.empty() && !has_inference_token) {
    return Unauthenticated(caller, "inference");
  }
  return needed == Privilege::kAdmin ? AuthorizeLocal(options, caller) : absl::OkStatus();
}

}  // namespace onnxd
