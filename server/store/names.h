// Validates the names that clients may choose, so that no name can escape the store's directory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace onnxd {

// Every file and folder that holds the store's own records starts with this.
inline constexpr std::string_view kRecordPrefix = ".onnxd";

// 1 to 255 bytes of UTF-8 with no slash, backslash or control character, and no dot in front.
absl::Status CheckModelName(std::string_view name);

// Normalizes a relative path by removing "./" and "//". Fails if the path leaves its folder or
// names one of the store's records.
absl::StatusOr<std::string> CleanRelativePath(std::string_view path);

// Parses a version folder's name: a number above 0, with no sign or leading zero. Otherwise
// nullopt.
std::optional<int64_t> VersionOfFolder(std::string_view name);

// Whether a file is named like a model, in any letter case, and is not hidden.
bool HasOnnxSuffix(std::string_view name);

}  // namespace onnxd
