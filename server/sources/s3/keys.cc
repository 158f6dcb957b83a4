#include "server/sources/s3/keys.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"
#include "server/store/names.h"

namespace onnxd::s3 {
namespace {

constexpr std::string_view kRecords = ".onnxd/";
constexpr std::string_view kFormatRecord = ".onnxd/format";
constexpr std::string_view kModelRecords = ".onnxd/models/";

// A store that was copied to a bucket has these records. Its locks and staged uploads mean nothing.
bool IsUsefulRecord(std::string_view key) {
  return key == kFormatRecord ||
         (absl::ConsumePrefix(&key, kModelRecords) && CheckModelName(key).ok());
}

absl::Status CheckKey(const std::string& key, const Listing& listing) {
  std::string_view path = key;
  if (!absl::ConsumeSuffix(&path, "/")) {
    const auto below = listing.lower_bound(key + "/");
    if (below != listing.end() && below->first.starts_with(key + "/")) {
      return Invalid("the file name %s is also that of a folder", Quoted(key));
    }
    absl::ConsumeSuffix(&path, absl::StrCat("/", kManifestFile));
  }
  ASSIGN_OR_RETURN(const std::string clean, CleanRelativePath(path));
  if (clean == path) return absl::OkStatus();
  return Invalid("the file name %s holds \"//\" or \"./\"", Quoted(key));
}

}  // namespace

Groups GroupKeys(const Listing& listing, std::vector<std::string>& ignored) {
  Groups groups;
  for (const auto& [key, object] : listing) {
    if (key == kManifestFile || IsUsefulRecord(key)) {
      groups[GroupOf(key)][key] = object;
    } else if (key.empty() || key.starts_with(kRecordPrefix)) {
      continue;
    } else if (const absl::Status status = CheckKey(key, listing); !status.ok()) {
      ignored.emplace_back(status.message());
    } else {
      groups[GroupOf(key)][key] = key.ends_with('/') ? Object{} : object;
    }
  }
  return groups;
}

std::string GroupOf(std::string_view path) {
  const bool is_model_record = absl::ConsumePrefix(&path, kModelRecords);
  const std::string_view top = Leading(path, 1);
  const bool is_of_root = (top == path && !is_model_record) || IsRecord(path) ||
                          VersionOfFolder(top) || top == kGraphFolder;
  return is_of_root ? "" : std::string(top);
}

bool IsRecord(std::string_view path) { return path.starts_with(kRecords); }

bool IsInVersionOfModel(std::string_view path) {
  const std::string_view model = Leading(path, 1);
  const std::string_view folder = Leading(path, 2);
  return folder.size() > model.size() && folder.size() < path.size() &&
         VersionOfFolder(folder.substr(model.size() + 1)).has_value();
}

std::string_view Leading(std::string_view path, int count) {
  path = absl::StripSuffix(path, "/");
  size_t end = 0;
  for (int i = 0; i < count && end != std::string_view::npos; ++i) end = path.find('/', end + 1);
  return path.substr(0, end);
}

}  // namespace onnxd::s3
