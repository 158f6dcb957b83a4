#include "server/store/names.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr size_t kMaxNameBytes = 255;
constexpr size_t kMaxPathBytes = 1024;
constexpr size_t kMaxPathDepth = 16;
constexpr size_t kMaxVersionDigits = 18;

// Describes what is wrong with one path component, or returns an empty string if it is valid.
std::string_view FlawOf(std::string_view name) {
  if (name.empty()) return "is empty";
  if (name.size() > kMaxNameBytes) return "is longer than 255 bytes";
  if (name.find_first_of("/\\") != std::string_view::npos) return "holds a slash or a backslash";
  if (Printable(name) != name) return "holds a control character, or is not UTF-8";
  return {};
}

}  // namespace

absl::Status CheckModelName(std::string_view name) {
  const std::string_view flaw = name.starts_with('.') ? "starts with a dot" : FlawOf(name);
  return flaw.empty() ? absl::OkStatus() : Invalid("the model name %s %s", Quoted(name), flaw);
}

absl::StatusOr<std::string> CleanRelativePath(std::string_view path) {
  const auto refuse = [&](std::string_view flaw) {
    return Invalid("the file name %s %s", Quoted(path), flaw);
  };
  if (path.size() > kMaxPathBytes) return refuse("is longer than 1024 bytes");
  if (path.starts_with('/')) return refuse("is absolute; expected one within the model's folder");
  std::vector<std::string_view> parts;
  for (const std::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    if (part == ".") continue;
    if (part == "..") return refuse("holds \"..\"; expected one within the model's folder");
    if (part.starts_with(kRecordPrefix)) return refuse("is reserved for the store's records");
    if (const std::string_view flaw = FlawOf(part); !flaw.empty()) return refuse(flaw);
    parts.push_back(part);
  }
  if (parts.empty()) return refuse("is empty");
  if (parts.size() > kMaxPathDepth) return refuse("is more than 16 folders deep");
  return absl::StrJoin(parts, "/");
}

std::optional<int64_t> VersionOfFolder(std::string_view name) {
  int64_t version = 0;
  if (name.size() > kMaxVersionDigits || !absl::SimpleAtoi(name, &version) || version <= 0 ||
      absl::StrCat(version) != name) {
    return std::nullopt;
  }
  return version;
}

bool HasOnnxSuffix(std::string_view name) {
  return !name.starts_with('.') && absl::EndsWithIgnoreCase(name, ".onnx");
}

}  // namespace onnxd
