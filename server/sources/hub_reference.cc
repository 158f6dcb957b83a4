#include "server/sources/hub_reference.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

bool IsPublicHub(std::string_view host) {
  absl::ConsumePrefix(&host, "www.");
  return host == "huggingface.co" || host == "hf.co";
}

// What follows the hub's address, if `text` has one.
absl::StatusOr<std::string> PathOnHub(std::string_view text, const Url& endpoint) {
  if (absl::ConsumePrefix(&text, "hf://")) return std::string(text);
  const bool has_scheme = absl::StrContains(text, "://");
  if (!has_scheme && !IsPublicHub(text.substr(0, text.find('/')))) return std::string(text);
  ASSIGN_OR_RETURN(const Url url, Url::Parse(absl::StrCat(has_scheme ? "" : "https://", text)));
  std::string path = url.target.substr(0, url.target.find('?'));
  if (url.Origin() == endpoint.Origin())
    return std::string(absl::StripPrefix(path, endpoint.target));
  if (IsPublicHub(url.host)) return path;
  return Invalid("%s is not the hub, which is %s. HF_ENDPOINT names another", url.Origin(),
                 endpoint.Origin());
}

}  // namespace

bool IsRepositoryName(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '/');
  return parts.size() == 2 && std::ranges::all_of(parts, [](std::string_view part) {
           return !part.empty() && part.size() <= 100 && part[0] != '.' &&
                  PercentEncode(part) == part;
         });
}

absl::StatusOr<HubReference> ParseHubReference(std::string_view text, const Url& endpoint) {
  ASSIGN_OR_RETURN(const std::string path, PathOnHub(absl::StripAsciiWhitespace(text), endpoint));
  const std::vector<std::string> parts = absl::StrSplit(path, '/', absl::SkipEmpty());
  if (parts.size() > 2 && (parts[0] == "datasets" || parts[0] == "spaces")) {
    return Invalid("%s is among the hub's %s, and only models can be pulled", Quoted(path),
                   parts[0]);
  }
  HubReference reference;
  if (parts.size() >= 2) {
    reference.repository = absl::StrCat(parts[0], "/", absl::StripSuffix(parts[1], ".git"));
  }
  const bool has_revision =
      parts.size() > 3 && (parts[2] == "tree" || parts[2] == "blob" || parts[2] == "resolve" ||
                           parts[2] == "raw" || parts[2] == "commit");
  if (!IsRepositoryName(reference.repository) || (parts.size() > 2 && !has_revision)) {
    return Invalid("expected ORG/REPO, such as Xenova/all-MiniLM-L6-v2, or its URL, but got %s",
                   Quoted(path));
  }
  if (!has_revision) return reference;
  // The hub writes the revision refs/pr/1 with or without escapes.
  const auto file = parts.begin() + (parts[3] == "refs" && parts.size() >= 6 ? 6 : 4);
  reference.revision = PercentDecode(absl::StrJoin(parts.begin() + 3, file, "/"));
  if (file != parts.end() && HasOnnxSuffix(parts.back())) {
    reference.file = PercentDecode(absl::StrJoin(file, parts.end(), "/"));
  }
  return reference;
}

}  // namespace onnxd
