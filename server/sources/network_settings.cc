#include "server/sources/network_settings.h"

#include <arpa/inet.h>

#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "server/store/files.h"

namespace onnxd {
namespace {

constexpr auto kSystemBundles = std::to_array<std::string_view>({
    "/etc/ssl/certs/ca-certificates.crt",  // Debian, Ubuntu, Arch, distroless
    "/etc/pki/tls/certs/ca-bundle.crt",    // Older Red Hat and Fedora
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",  // SUSE
    "/etc/ssl/cert.pem",       // Alpine
});

// The bytes of an IP address. Empty for a name.
std::string AddressBytes(const std::string& host) {
  const bool is_v6 = absl::StrContains(host, ':');
  std::string bytes(is_v6 ? 16 : 4, '\0');
  return inet_pton(is_v6 ? AF_INET6 : AF_INET, host.c_str(), bytes.data()) == 1 ? bytes : "";
}

// `entry` is "*", a domain, which covers its subdomains, or an address with an optional /BITS.
bool Covers(std::string_view entry, const std::string& host) {
  if (entry == "*") return true;
  const std::string address = AddressBytes(host);
  if (address.empty()) {
    const std::string domain =
        absl::AsciiStrToLower(absl::StripSuffix(absl::StripPrefix(entry, "."), "."));
    const std::string_view name = absl::StripSuffix(host, ".");
    return name == domain || name.ends_with("." + domain);
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(entry, '/');
  const std::string network = AddressBytes(parts.first);
  size_t bits = 8 * network.size();
  if (network.size() != address.size() ||
      (!parts.second.empty() && !absl::SimpleAtoi(parts.second, &bits)) ||
      bits > 8 * network.size()) {
    return false;
  }
  for (size_t bit = 0; bit < bits; ++bit) {
    if (((network[bit / 8] ^ address[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

// The variable's name in the letter case in which it is set. Empty if it is not.
std::string SetSpelling(const std::string& name) {
  if (!EnvironmentValue(name).empty()) return name;
  const std::string upper = absl::AsciiStrToUpper(name);
  // A web server sets HTTP_PROXY from a request's header, so curl ignores that one too.
  return upper == "HTTP_PROXY" || EnvironmentValue(upper).empty() ? "" : upper;
}

}  // namespace

std::string EnvironmentValue(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

absl::StatusOr<std::optional<Url>> ProxyFor(const Url& url) {
  std::string variable = SetSpelling(url.scheme + "_proxy");
  if (variable.empty()) variable = SetSpelling("all_proxy");
  if (variable.empty()) return std::nullopt;
  const std::string exceptions = EnvironmentValue(SetSpelling("no_proxy"));
  for (const std::string_view entry :
       absl::StrSplit(exceptions, absl::ByAnyChar(", \t"), absl::SkipEmpty())) {
    if (Covers(entry, url.host)) return std::nullopt;
  }
  const std::string text = EnvironmentValue(variable);
  absl::StatusOr<Url> proxy = Url::Parse(absl::StrContains(text, "://") ? text : "http://" + text);
  RETURN_IF_ERROR(At(variable, proxy.status()));
  const std::string& scheme = proxy->scheme;
  if (scheme != "http" && scheme != "https" && scheme != "socks5" && scheme != "socks5h") {
    return Invalid("%s: expected an http, https, socks5 or socks5h proxy, but got %s", variable,
                   scheme);
  }
  if (!proxy->port_is_given && scheme != "https") proxy->port = 1080;
  return *std::move(proxy);
}

Authorities FindAuthorities() {
  for (const char* variable : {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    const std::string path = EnvironmentValue(variable);
    if (!path.empty()) return IsFolder(path) ? Authorities{.folder = path} : Authorities{path};
  }
  Authorities found{EnvironmentValue("SSL_CERT_FILE"), EnvironmentValue("SSL_CERT_DIR")};
  std::error_code ignored;
  const Path program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  std::vector<Path> bundles(kSystemBundles.begin(), kSystemBundles.end());
  bundles.push_back(program.parent_path().parent_path() / "share" / "cacert.pem");
  for (const Path& bundle : bundles) {
    if (found.file.empty() && IsFile(bundle)) found.file = bundle;
  }
  return found;
}

}  // namespace onnxd
