#include "server/store/ensemble_folder.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/store/manifest.h"

namespace onnxd {

absl::StatusOr<bool> HasEnsembleConfig(const Path& folder) {
  const absl::StatusOr<std::string> text = ReadTextFile(folder / kConfigFile);
  if (IsIoError(text.status())) return text.status();
  if (!text.ok()) return false;
  for (const std::string_view line : absl::StrSplit(*text, '\n')) {
    if (absl::StrContains(line.substr(0, line.find('#')), "ensemble_scheduling")) return true;
  }
  return false;
}

}  // namespace onnxd
