#include "server/store/export_folder.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "server/store/graph_choice.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxConfigBytes = 64 << 20;
constexpr auto kTellingFiles =
    std::to_array<std::string_view>({kGraphSettingFile, "tokenizer.json", "tokenizer_config.json",
                                     "modules.json", "preprocessor_config.json", kGenAiConfigFile});
// Many programs have a config.json. These keys are those of transformers and timm.
constexpr auto kTellingKeys = std::to_array<std::string_view>(
    {"\"model_type\"", "\"architectures\"", "\"pretrained_cfg\"", "\"crop_pct\""});

// A path that is not a folder has no entries.
absl::StatusOr<std::vector<std::string>> Entries(const Path& path) {
  absl::StatusOr<std::vector<std::string>> names = ListFolder(path);
  if (absl::IsNotFound(names.status())) return std::vector<std::string>();
  return names;
}

// Whether there is a version folder with a graph in `folder`, or `depth` levels below it.
absl::StatusOr<bool> HoldsVersions(const Path& folder, int depth) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Entries(folder));
  for (const std::string& name : names) {
    if (name.starts_with('.') || name == "lost+found") continue;
    bool found = false;
    if (std::ranges::all_of(name, absl::ascii_isdigit)) {
      // A link that leads nowhere may be a version whose volume is away.
      ASSIGN_OR_RETURN(const FileInfo info, Stat(folder / name));
      ASSIGN_OR_RETURN(found, HoldsGraph(folder / name));
      found = found || info.type == FileType::kMissing;
    } else if (depth > 0) {
      ASSIGN_OR_RETURN(found, HoldsVersions(folder / name, depth - 1));
    }
    if (found) return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<bool> HasTaskFiles(const Path& folder) {
  for (const std::string_view name : kTellingFiles) {
    ASSIGN_OR_RETURN(const FileInfo info, StatLink(folder / name));
    if (info.type != FileType::kMissing) return true;
  }
  const absl::StatusOr<std::string> config = ReadFile(folder / "config.json", kMaxConfigBytes);
  if (IsIoError(config.status())) return config.status();
  return config.ok() && std::ranges::any_of(kTellingKeys, [&](std::string_view key) {
           return absl::StrContains(*config, key);
         });
}

absl::StatusOr<bool> HoldsGraph(const Path& folder) {
  const absl::StatusOr<std::vector<std::string>> graphs = ListGraphs(folder);
  if (IsIoError(graphs.status())) return graphs.status();
  if (!graphs.ok() || !graphs->empty()) return graphs.ok();
  ASSIGN_OR_RETURN(const std::string setting, ReadGraphSetting(folder));
  if (!CleanRelativePath(setting).ok()) return false;
  ASSIGN_OR_RETURN(const FileInfo info, Stat(folder / setting));
  return info.is_file();
}

absl::StatusOr<bool> IsExportFolder(const Path& folder) {
  ASSIGN_OR_RETURN(const bool has_graph, HoldsGraph(folder));
  if (!has_graph) return false;
  ASSIGN_OR_RETURN(const bool has_task_files, HasTaskFiles(folder));
  if (!has_task_files) return false;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Entries(folder));
  const auto is_exported = [](const std::string& name) {
    return IsNamedModel(name) || IsGenerationGraph(name) || name == kGraphSettingFile ||
           name == kGenAiConfigFile;
  };
  if (std::ranges::count_if(names, HasOnnxSuffix) > 1 && std::ranges::none_of(names, is_exported)) {
    return false;
  }
  ASSIGN_OR_RETURN(const bool has_versions, HoldsVersions(folder, /*depth=*/1));
  return !has_versions;
}

Path ExportFolderOf(const Path& graph) {
  if (!IsNamedModel(graph.native())) return {};
  std::error_code ignored;
  Path beside = std::filesystem::absolute(graph, ignored).lexically_normal().parent_path();
  // After an I/O error the files are looked for, so that reading them reports it.
  if (beside.filename() == kGraphFolder && HasTaskFiles(beside.parent_path()).value_or(true)) {
    return beside.parent_path();
  }
  if (!HasTaskFiles(beside).value_or(true)) beside.clear();
  return beside;
}

}  // namespace onnxd
