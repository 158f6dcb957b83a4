#include "server/config/task_files.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/export_folder.h"
#include "server/store/graph_choice.h"
#include "server/store/names.h"

namespace onnxd {

static_assert(kGraphSettingFile == kTaskSettingsFile);

std::vector<Path> TaskFolders(const ModelFolder& model, int64_t version, const Path& graph) {
  const auto found = model.versions.find(version);
  if (found == model.versions.end()) return {};
  const auto& [own, loose_file] = found->second;
  const Path top = model.in_store ? Path() : ExportFolderOf(loose_file);
  if (model.folder.empty() && !loose_file.empty() && top.empty()) return {};

  std::vector<Path> folders;
  const auto add = [&](const Path& folder) {
    const Path place = folder.empty() ? "." : folder;
    if (std::ranges::count(folders, place) == 0) folders.push_back(place);
  };
  if (!graph.empty()) add(graph.parent_path());
  add(own);
  if (graph.empty() && IsFolder(own / kGraphFolder)) add(own / kGraphFolder);
  // The files around a graph that was copied to the top are not those of the versions beside it.
  if (!model.folder.empty() && model.folder != own &&
      ListGraphs(model.folder).value_or(std::vector<std::string>()).empty()) {
    add(model.folder);
  }
  if (!top.empty()) add(top);
  return folders;
}

absl::StatusOr<Path> TaskFiles::Find(std::string_view name) const {
  // modules.json chooses some of the names.
  RETURN_IF_ERROR(CleanRelativePath(name).status());
  for (const Path& folder : folders_) {
    ASSIGN_OR_RETURN(const FileInfo info, used_.Add(folder / name));
    if (info.is_file()) return folder / name;
    if (info.type != FileType::kMissing) continue;
    ASSIGN_OR_RETURN(const FileInfo link, StatLink(folder / name));
    if (link.type == FileType::kLink) return Invalid("it is a link that leads nowhere");
  }
  return absl::NotFoundError("the folder has no such file");
}

absl::StatusOr<std::string> TaskFiles::Read(std::string_view name) const {
  ASSIGN_OR_RETURN(const Path path, Find(name));
  ASSIGN_OR_RETURN(std::string content, ReadFile(path, kMaxTaskFileBytes));
  if (content.starts_with("version https://git-lfs")) {
    return Invalid("it is a Git LFS pointer; run `git lfs pull`, or download the file itself");
  }
  return content;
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
