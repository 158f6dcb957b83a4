// Changes to onnxd.json, as typed after --set.
#pragma once

#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace onnxd {

struct SettingChanges {
  // The setting "file", which is applied by choosing the graph. Empty if it is not given.
  std::string file;
  // The other keys, each with its value as JSON. "null" removes the key.
  std::map<std::string, std::string> values;
};

// Reads and checks words such as normalize=false, columns=a,b,c and "prompt=query: ".
absl::StatusOr<SettingChanges> ParseSettingChanges(std::span<const std::string> assignments);

// The text of an onnxd.json with the changes made, and checked. Its "file" is that of `changes`, or
// is left out.
absl::StatusOr<std::string> ApplySettingChanges(std::string settings,
                                                const SettingChanges& changes);

}  // namespace onnxd
