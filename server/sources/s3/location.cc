#include "server/sources/s3/location.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/network_settings.h"

namespace onnxd::s3 {
namespace {

absl::StatusOr<Url> ParseEndpoint(std::string_view text) {
  ASSIGN_OR_RETURN(Url url, Url::Parse(text));
  if ((url.scheme != "http" && url.scheme != "https") || !url.user.empty() || url.target != "/") {
    return Invalid("expected an endpoint such as https://HOST:PORT, with no login and no path");
  }
  return url;
}

absl::StatusOr<std::optional<Url>> EndpointOfEnvironment() {
  for (const char* variable : {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}) {
    const std::string text = EnvironmentValue(variable);
    if (text.empty()) continue;
    absl::StatusOr<Url> url = ParseEndpoint(text);
    RETURN_IF_ERROR(At(variable, url.status()));
    return *std::move(url);
  }
  return std::nullopt;
}

absl::Status ParseInto(std::string_view rest, Location& location) {
  const bool is_https = absl::ConsumePrefix(&rest, "https://");
  const bool has_scheme = is_https || absl::ConsumePrefix(&rest, "http://");
  const std::vector<std::string_view> parts = absl::StrSplit(rest, '/', absl::SkipEmpty());
  auto part = parts.begin();
  if (part != parts.end() && (has_scheme || absl::StrContains(*part, ':'))) {
    ASSIGN_OR_RETURN(location.endpoint,
                     ParseEndpoint(absl::StrCat(is_https ? "https://" : "http://", *part++)));
  } else {
    ASSIGN_OR_RETURN(location.endpoint, EndpointOfEnvironment());
  }
  if (part == parts.end()) return Invalid("it names no bucket; expected s3://BUCKET/PREFIX");
  location.bucket = *part++;
  if (PercentEncode(location.bucket) != location.bucket || location.bucket.starts_with('.')) {
    return Invalid("%s is not the name of a bucket", Quoted(location.bucket));
  }
  for (; part != parts.end(); ++part) {
    if (*part == "." || *part == ".." || Printable(*part) != *part) {
      return Invalid("its prefix may not hold %s", Quoted(*part));
    }
    absl::StrAppend(&location.prefix, *part, "/");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Location> Location::Parse(std::string_view url) {
  const std::string_view rest = absl::StripPrefix(url, kScheme);
  // A secret key may hold a slash, so a login cannot be told from an endpoint and a prefix.
  const size_t at = rest.find('@');
  if (absl::StrContains(rest, '?') || (at != std::string_view::npos && rest.find(':') < at)) {
    return Invalid(
        "an s3:// URL takes no login and no query; set AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY instead");
  }
  Location location;
  RETURN_IF_ERROR(At(Printable(url), ParseInto(rest, location)));
  return location;
}

}  // namespace onnxd::s3
