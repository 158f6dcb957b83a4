#include "server/sources/url.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

int DefaultPort(std::string_view scheme) { return scheme == "https" ? 443 : 80; }

std::string Bracketed(const std::string& host) {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]") : host;
}

bool HasScheme(std::string_view text) {
  const size_t end = text.find("://");
  return end != kNowhere && end > 0 &&
         std::ranges::all_of(text.substr(0, end), absl::ascii_isalnum);
}

// Drops the fragment and dot segments, and escapes what a request line cannot hold.
std::string CleanTarget(std::string_view target) {
  target = target.substr(0, target.find('#'));
  const std::string_view path = target.substr(0, target.find('?'));
  std::vector<std::string_view> segments;
  for (const std::string_view segment : absl::StrSplit(absl::StripPrefix(path, "/"), '/')) {
    if (segment == ".." && !segments.empty()) segments.pop_back();
    if (segment != ".." && segment != ".") segments.push_back(segment);
  }
  return PercentEncode(absl::StrCat("/", absl::StrJoin(segments, "/"), target.substr(path.size())),
                       "%/?:@!$&'()*+,;=[]");
}

absl::Status ReadAuthority(std::string_view authority, Url& url) {
  if (const size_t at = authority.rfind('@'); at != kNowhere) {
    const std::pair<std::string_view, std::string_view> login =
        absl::StrSplit(authority.substr(0, at), absl::MaxSplits(':', 1));
    url.user = PercentDecode(login.first);
    url.password = PercentDecode(login.second);
    authority.remove_prefix(at + 1);
  }
  const bool bracketed = absl::ConsumePrefix(&authority, "[");
  url.host = absl::AsciiStrToLower(authority.substr(0, authority.find(bracketed ? ']' : ':')));
  authority.remove_prefix(url.host.size());
  if (url.host.empty() || PercentEncode(url.host, ":") != url.host ||
      (bracketed && !absl::ConsumePrefix(&authority, "]"))) {
    return Invalid("the URL has no valid host");
  }
  url.port = DefaultPort(url.scheme);
  url.port_is_given = !authority.empty() && authority != ":";
  if (url.port_is_given &&
      (!absl::ConsumePrefix(&authority, ":") || !absl::SimpleAtoi(authority, &url.port) ||
       url.port < 1 || url.port > 65535)) {
    return Invalid("the URL's port is not a number from 1 to 65535");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Url> Url::Parse(std::string_view text) {
  if (!HasScheme(text)) return Invalid("expected a URL such as https://example.com");
  Url url{.scheme = absl::AsciiStrToLower(text.substr(0, text.find(':')))};
  text.remove_prefix(url.scheme.size() + 3);
  const std::string_view authority = text.substr(0, text.find_first_of("/?#"));
  RETURN_IF_ERROR(ReadAuthority(authority, url));
  url.target = CleanTarget(text.substr(authority.size()));
  return url;
}

absl::StatusOr<Url> Url::Resolve(std::string_view reference) const {
  if (HasScheme(reference)) return Parse(reference);
  if (reference.starts_with("//")) return Parse(absl::StrCat(scheme, ":", reference));
  std::string_view base = std::string_view(target).substr(0, target.find('?'));
  if (!reference.starts_with('?')) {
    base = base.substr(0, reference.starts_with('/') ? 0 : base.rfind('/') + 1);
  }
  Url url = *this;
  url.target = CleanTarget(absl::StrCat(base, reference));
  return url;
}

std::string Url::HostAndPort() const { return absl::StrCat(Bracketed(host), ":", port); }

std::string Url::Authority() const {
  return port == DefaultPort(scheme) ? Bracketed(host) : HostAndPort();
}

std::string Url::Origin() const { return absl::StrCat(scheme, "://", Authority()); }

std::string PercentEncode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char byte : text) {
    if (absl::ascii_isalnum(byte) || absl::StrContains("-._~", byte) ||
        absl::StrContains(kept, byte)) {
      encoded += byte;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", static_cast<unsigned char>(byte));
    }
  }
  return encoded;
}

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    std::string byte;
    const bool escaped =
        text[0] == '%' && text.size() >= 3 && absl::HexStringToBytes(text.substr(1, 2), &byte);
    decoded += escaped ? byte[0] : text[0];
    text.remove_prefix(escaped ? 3 : 1);
  }
  return decoded;
}

}  // namespace onnxd
