// The names that clients may choose. None of them can lead out of the store.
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

// A relative path that stays in its folder and names no record, without its "./" and "//".
absl::StatusOr<std::string> CleanRelativePath(std::string_view path);

// The number of a version folder: above 0, and with no sign or zero in front.
std::optional<int64_t> VersionOfFolder(std::string_view name);

// Whether a file is named like a model, in any letter case, and is not hidden.
bool HasOnnxSuffix(std::string_view name);

}  // namespace onnxd
