#include "server/config/task_files.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"

namespace onnxd {

std::vector<Path> TaskFolders(const ModelFolder& model, int64_t version, const Path& graph) {
  const auto source = model.versions.find(version);
  if (model.folder.empty() || source == model.versions.end()) return {};
  std::vector<Path> folders;
  for (const Path& folder : {graph.parent_path(), source->second.folder, model.folder}) {
    if (!folder.empty() && std::ranges::count(folders, folder) == 0) folders.push_back(folder);
  }
  return folders;
}

absl::StatusOr<Path> TaskFiles::Find(std::string_view name) const {
  // modules.json chooses some of the names.
  RETURN_IF_ERROR(CleanRelativePath(name).status());
  for (const Path& folder : folders_) {
    ASSIGN_OR_RETURN(const FileInfo info, used_.Add(folder / name));
    if (info.is_file()) return folder / name;
  }
  return absl::NotFoundError("the folder has no such file");
}

absl::StatusOr<std::string> TaskFiles::Read(std::string_view name) const {
  ASSIGN_OR_RETURN(const Path path, Find(name));
  return ReadFile(path, kMaxTaskFileBytes);
}

absl::StatusOr<JsonTree> TaskFiles::ReadJson(std::string_view name) const {
  ASSIGN_OR_RETURN(std::string content, Read(name));
  return ParseJsonFile(std::move(content));
}

absl::StatusOr<TaskSettings> ReadTaskSettings(const TaskFiles& files) {
  const absl::StatusOr<JsonTree> tree = files.ReadJson(kTaskSettingsFile);
  if (absl::IsNotFound(tree.status())) return TaskSettings{};
  RETURN_IF_ERROR(tree.status());
  return ParseTaskSettings(tree->root);
}

}  // namespace onnxd
