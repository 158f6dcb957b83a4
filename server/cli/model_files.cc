#include "server/cli/model_files.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/pipeline_config.h"
#include "server/config/task_file_names.h"
#include "server/config/task_files.h"
#include "server/lifecycle/version_loader.h"
#include "server/servables/graph/samples.h"
#include "server/store/export_folder.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"

namespace onnxd {
namespace {

// Empty if the path leads nowhere.
Path Real(const Path& path) {
  std::error_code ignored;
  return std::filesystem::canonical(path.empty() ? "." : path, ignored);
}

bool IsWithin(const Path& path, const Path& root) {
  return !root.empty() && std::ranges::mismatch(root, path).in1 == root.end();
}

// For a folder in the Hugging Face cache's models--ORG--REPO/snapshots/, that repository's folder.
Path CachedRepositoryOf(const Path& folder) {
  for (Path path = Real(folder); path.has_relative_path(); path = path.parent_path()) {
    if (path.filename() == "snapshots" &&
        path.parent_path().filename().native().starts_with("models--")) {
      return path.parent_path();
    }
  }
  return {};
}

// A link out of the folder is not followed, since a downloaded model could use one to upload any of
// the user's files. But a folder may be made of links, as Kubernetes mounts and the Hugging Face
// cache are. Its files then lie where the graph does, or among the cache's blobs.
bool StaysInside(const Path& file, const Path& folder, const Path& graph) {
  const Path real = Real(file);
  if (IsWithin(real, Real(folder))) return true;
  if (!graph.empty() && IsWithin(real, Real(graph).parent_path())) return true;
  const Path cached = CachedRepositoryOf(folder);
  return !cached.empty() &&
         (IsWithin(real, cached / "blobs") || IsWithin(real, cached.parent_path() / "blobs"));
}

// Missing files are left for the check to report.
void AddIfPresent(const Path& folder, const Path& name, const Path& graph, ModelFiles& files) {
  if (IsFile(folder / name) && StaysInside(folder / name, folder, graph)) {
    files.try_emplace(name.lexically_normal(), ModelFile{.path = folder / name});
  }
}

void AddGraph(const std::string& name, const Path& graph, ModelFiles& files) {
  files[name] = {.path = graph};
  for (const std::string& data : ExternalFiles(graph)) {
    AddIfPresent(graph.parent_path(), data, graph, files);
  }
}

absl::Status LeavesFolder(const Path& link) {
  return Invalid("%s is a link that leaves the model's folder; put the file itself there",
                 Quoted(link.native()));
}

struct LocalVersion {
  ModelFolder model;
  int64_t number = 0;
  ServingConfig config;
  // The setting "file" in its onnxd.json.
  std::string setting;
  // Empty for an ensemble.
  Path graph;

  const VersionSource& source() const { return model.versions.at(number); }
};

// The newest version at `path`. `chosen` overrides its setting "file".
absl::StatusOr<LocalVersion> FindVersion(const Path& path, const std::string& chosen) {
  const bool is_folder = IsFolder(path);
  if (!is_folder && !IsFile(path)) return NoSuchFile(path);
  if (!is_folder && !chosen.empty()) {
    return Invalid("--set file=PATH chooses within a folder, but %s is a file",
                   Quoted(path.native()));
  }
  absl::StatusOr<ModelFolder> model = ReadModelAt("", path);
  if (IsIoError(model.status())) return model.status();
  LocalVersion found{.model = std::move(model).value_or(ModelFolder{.folder = path})};
  if (found.model.versions.empty()) found.model.versions[1] = WholeFolder(path);
  found.number = PolicyVersion(found.model, 0);
  found.config = PeekConfig({.model = found.model, .version = found.number});
  if (found.config.ensemble) return found;
  UsedFiles used;
  const TaskFiles task_files(TaskFolders(found.model, found.number), used);
  found.setting = GraphSettingIn(task_files.Read(kTaskSettingsFile).value_or(""));
  absl::StatusOr<Path> graph = chosen.empty() ? FindGraph(found.source(), found.setting,
                                                          found.config.default_model_filename, used)
                                              : FindGraphIn(found.source().folder, chosen, used);
  RETURN_IF_ERROR(At(Quoted(path.native()), graph.status()));
  found.graph = *std::move(graph);
  return found;
}

// Unlike missing external data, a task file that is left out would go unnoticed, and change the
// model's answers. So one that cannot be sent is an error.
absl::Status AddTaskFile(const std::string& name, const std::vector<Path>& folders,
                         const Path& graph, ModelFiles& files) {
  UsedFiles used;
  const absl::StatusOr<Path> file = TaskFiles(folders, used).Find(name);
  if (absl::IsNotFound(file.status())) return absl::OkStatus();
  RETURN_IF_ERROR(At(Quoted(name), file.status()));
  if (std::ranges::none_of(folders,
                           [&](const Path& in) { return StaysInside(*file, in, graph); })) {
    return LeavesFolder(*file);
  }
  files.try_emplace(name, ModelFile{.path = *file});
  return absl::OkStatus();
}

absl::Status AddTaskFiles(const LocalVersion& version, ModelFiles& files) {
  UsedFiles used;
  const std::vector<Path> folders = TaskFolders(version.model, version.number, version.graph);
  const TaskFiles task_files(folders, used);
  const auto exists = [&](std::string_view name) {
    return !absl::IsNotFound(task_files.Find(name).status());
  };
  const std::string modules = task_files.Read(kModulesFile).value_or("");
  for (const auto& names : {NetworkFileNames(exists), SentenceFileNames(modules, exists)}) {
    for (const std::string& name : names) {
      RETURN_IF_ERROR(AddTaskFile(name, folders, version.graph, files));
    }
  }
  return absl::OkStatus();
}

absl::Status AddSettings(const LocalVersion& version, const SettingChanges& changes,
                         ModelFiles& files) {
  const std::string name(kTaskSettingsFile);
  RETURN_IF_ERROR(
      AddTaskFile(name, TaskFolders(version.model, version.number), version.graph, files));
  if (changes.values.empty() && version.setting.empty()) return absl::OkStatus();
  std::string text = "{}";
  if (files.contains(name)) {
    ASSIGN_OR_RETURN(text, ReadFile(files[name].path, kMaxTaskFileBytes));
  }
  // The setting "file" is left out, since the graph is sent as model.onnx.
  ASSIGN_OR_RETURN(text, ApplySettingChanges(std::move(text), {.values = changes.values}));
  files[name] = {.content = std::move(text)};
  return absl::OkStatus();
}

// Whether the settings among `files` turn the task off. The loader reports malformed ones.
bool HasNoTask(const ModelFiles& files) {
  const auto found = files.find(std::string(kTaskSettingsFile));
  if (found == files.end()) return false;
  const ModelFile& file = found->second;
  const absl::StatusOr<JsonTree> settings = ParseJsonFile(
      file.path.empty() ? file.content : ReadFile(file.path, kMaxTaskFileBytes).value_or(""));
  return settings.ok() &&
         settings->root.Get<std::string>("task", "").value_or("") == TaskName(TaskKind::kNone);
}

void AddConfigAndSamples(const LocalVersion& version, ModelFiles& files) {
  if (const Path folder = ConfigFolder(version.model, version.number); !folder.empty()) {
    files.try_emplace(std::string(kConfigFile), ModelFile{.path = folder / kConfigFile});
    for (const TensorConfig& output : version.config.outputs) {
      if (output.label_filename.empty()) continue;
      AddIfPresent(folder, output.label_filename, version.graph, files);
    }
    if (version.config.sequence) {
      for (const StateConfig& state : version.config.sequence->states) {
        if (!state.initial_file.empty())
          AddIfPresent(folder, state.initial_file, version.graph, files);
      }
    }
  }
  const Path& folder = version.source().folder;
  for (const auto& [set, sample] : NumberedFiles(folder, kSamplePrefix, "")) {
    for (const std::string_view prefix : {"input_", "output_"}) {
      for (const auto& [number, value] : NumberedFiles(sample, prefix, ".pb")) {
        AddIfPresent(folder, sample.filename() / value.filename(), version.graph, files);
      }
    }
  }
}

}  // namespace

absl::StatusOr<ModelFiles> CollectModelFiles(const Path& path, const SettingChanges& changes) {
  ASSIGN_OR_RETURN(const LocalVersion version, FindVersion(path, changes.file));
  const Path& graph = version.graph;
  ModelFiles files;
  if (graph.empty()) {
    AddConfigAndSamples(version, files);
    return files;
  }
  AddGraph(std::string(kModelFile), graph, files);
  if (IsFolder(path)) AddConfigAndSamples(version, files);
  RETURN_IF_ERROR(AddSettings(version, changes, files));
  if (HasNoTask(files)) return files;
  UsedFiles used;
  for (const auto& [name, stored] : FindCompanions(version.source(), graph, used).names()) {
    const Path companion = graph.parent_path() / name;
    if (!StaysInside(companion, version.source().folder, graph)) return LeavesFolder(companion);
    AddGraph(stored, companion, files);
  }
  if (const absl::Status added = AddTaskFiles(version, files); !added.ok()) {
    return absl::Status(added.code(), absl::StrCat(added.message(),
                                                   ". With --set task=none, only the graph's "
                                                   "files are sent"));
  }
  return files;
}

absl::StatusOr<LocalGraph> GraphAt(const Path& path) {
  const absl::StatusOr<LocalVersion> version = FindVersion(path, "");
  if (!version.ok() && IsFile(path)) return LocalGraph{.file = path};
  RETURN_IF_ERROR(version.status());
  if (version->graph.empty())
    return Invalid("an ensemble runs only in a server, beside its members");
  // A malformed onnxd.json may have been meant to choose another graph or precision.
  UsedFiles used;
  const absl::StatusOr<TaskSettings> settings =
      ReadTaskSettings(TaskFiles(TaskFolders(version->model, version->number), used));
  RETURN_IF_ERROR(At(kTaskSettingsFile, settings.status()));
  if (IsFile(path)) return LocalGraph{.file = path, .precision = settings->precision};
  return LocalGraph{version->graph, version->source().folder, settings->precision};
}

void MentionOtherGraphs(const Path& path) {
  if (!IsFolder(path)) return;
  const absl::StatusOr<LocalVersion> version = FindVersion(path, "");
  if (!version.ok() || !version->setting.empty() || version->graph.empty()) return;
  const Path& folder = version->source().folder;
  const std::string taken = version->graph.lexically_relative(folder);
  const std::string others =
      OtherGraphs(ListGraphs(folder).value_or(std::vector<std::string>()), taken);
  if (others.empty()) return;
  std::cerr << "Taking " << Quoted(taken) << ". The folder also has " << others
            << ". To take one of those, give its path, or set \"file\" in onnxd.json.\n";
}

absl::Status NoSuchFile(const Path& path) {
  return Invalid("%s %s",
                 IsFolder(path) ? "expected a file, but got the folder" : "there is no file",
                 Quoted(path.native()));
}

bool IsRepository(const Path& path) {
  if (!IsFolder(path) || IsExportFolder(path).value_or(false)) return false;
  const StoreLayout layout(path, "");
  const absl::StatusOr<ModelFolder> model = ReadModelFolder("", path);
  if (!model.ok() || model->versions.empty() ||
      model->versions.begin()->second.loose_file.empty()) {
    return true;
  }
  const std::vector<std::string> names = layout.Names().value_or(std::vector<std::string>());
  return std::ranges::count_if(names, [&](const auto& name) { return layout.Locate(name).ok(); }) >
         1;
}

std::string DefaultModelName(const Path& path) {
  const Path cached = CachedRepositoryOf(IsFolder(path) ? path : path.parent_path());
  if (!cached.empty()) {
    const std::vector<std::string> parts = absl::StrSplit(cached.filename().native(), "--");
    return parts.back();
  }
  const Path top = path.filename() == kModelFile ? ExportFolderOf(path) : Path();
  return StoreLayout(top.filename().empty() || IsFile(top / kModelFile) ? path : top, "")
      .NameOfRoot();
}

}  // namespace onnxd
