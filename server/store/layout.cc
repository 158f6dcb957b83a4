#include "server/store/layout.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/findings.h"
#include "server/store/manifest.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

std::vector<std::string> NamesIn(const Path& folder) {
  return ListFolder(folder).value_or(std::vector<std::string>());
}

bool HasOnnxSuffix(std::string_view name) {
  return !name.starts_with('.') && absl::EndsWithIgnoreCase(name, ".onnx");
}

std::vector<std::string> OnnxFilesIn(const Path& folder) {
  std::vector<std::string> names = NamesIn(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !HasOnnxSuffix(name) || !IsFile(folder / name);
  });
  return names;
}

// Hashes the files in `path`, and those in `depth` levels of folders below it.
void AddToStamp(const Path& path, int depth, Stamp& stamp) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return;
  if (!S_ISDIR(info.st_mode)) {
    stamp.hash = absl::HashOf(stamp.hash, path.native(), info.st_size, info.st_mtim.tv_sec,
                              info.st_mtim.tv_nsec, info.st_ino);
    stamp.modified = std::max<int64_t>(stamp.modified, info.st_mtim.tv_sec);
    stamp.bytes += info.st_size;
  } else if (depth >= 0) {
    for (const std::string& name : NamesIn(path)) {
      if (!name.starts_with('.')) AddToStamp(path / name, depth - 1, stamp);
    }
  }
}

absl::Status NoModel(std::string_view name) {
  return absl::NotFoundError(absl::StrFormat("there is no model %s", Quoted(name)));
}

}  // namespace

int64_t LeadingVersion(const ModelFolder& model, int64_t pin) {
  if (model.versions.contains(pin)) return pin;
  return model.versions.empty() ? 0 : model.versions.rbegin()->first;
}

absl::StatusOr<ModelFolder> ReadModelFolder(std::string_view name, const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListFolder(folder));
  ModelFolder model{.name = std::string(name), .folder = folder};
  for (const std::string& entry : entries) {
    const std::optional<int64_t> version = VersionOfFolder(entry);
    if (version && IsFolder(folder / entry)) model.versions[*version] = {.folder = folder / entry};
  }
  if (!model.versions.empty()) return model;
  if (const absl::StatusOr<Path> file = FindModelFile({.folder = folder}, ""); file.ok()) {
    model.versions[1] = {.folder = folder, .loose_file = *file};
  } else if (!IsFile(folder / kConfigFile)) {
    return NoModel(name);
  }
  return model;
}

absl::StatusOr<ModelFolder> ReadModelAt(std::string_view name, const Path& path) {
  if (IsFolder(path)) return ReadModelFolder(name, path);
  if (!IsFile(path)) return NoModel(name);
  return ModelFolder{.name = std::string(name),
                     .versions = {{1, {.folder = path.parent_path(), .loose_file = path}}}};
}

StoreLayout::StoreLayout(const Path& root, std::string model_name)
    : model_name_(std::move(model_name)) {
  // Links stay unresolved, since Kubernetes updates a volume by pointing one elsewhere.
  std::error_code ignored;
  root_ = std::filesystem::absolute(root, ignored);
  while (root_.has_relative_path() && (!root_.has_filename() || root_.filename() == ".")) {
    root_ = root_.parent_path();
  }
}

bool StoreLayout::IsOneModel() const {
  if (IsFile(root_)) return true;
  if (IsFolder(root_ / kRecordPrefix)) return false;
  // A repository may hold a model named "1", but not with a model file right inside.
  return std::ranges::any_of(NamesIn(root_), [&](const std::string& name) {
    return (name == kConfigFile && !IsFolder(root_ / name)) ||
           (VersionOfFolder(name) && std::ranges::any_of(NamesIn(root_ / name), HasOnnxSuffix));
  });
}

std::string StoreLayout::NameOfRoot() const {
  if (!model_name_.empty()) return model_name_;
  Path named = root_;
  if (IsFile(root_)) {
    named = root_.filename() == kModelFile ? root_.parent_path() : root_.stem();
    if (VersionOfFolder(named.filename().native()) && named.has_parent_path()) {
      named = named.parent_path();
    }
  }
  return CheckModelName(named.filename().native()).ok() ? named.filename().native() : "model";
}

std::map<std::string, Path> StoreLayout::LooseFiles() const {
  const std::vector<std::string> names = OnnxFilesIn(root_);
  std::map<std::string, Path> files;
  for (const std::string& name : names) {
    const bool nameless = names.size() == 1 && (name == kModelFile || !model_name_.empty());
    files[nameless ? NameOfRoot() : Path(name).stem().native()] = root_ / name;
  }
  return files;
}

absl::StatusOr<std::vector<std::string>> StoreLayout::Names() const {
  if (IsOneModel()) return std::vector{NameOfRoot()};
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListFolder(root_));
  std::set<std::string> names;
  for (const std::string& entry : entries) {
    // Every ext4 volume has a lost+found, which only root may list.
    if (entry != "lost+found" && IsFolder(root_ / entry)) names.insert(entry);
  }
  for (const auto& [name, path] : LooseFiles()) names.insert(name);
  std::erase_if(names, [](const std::string& name) { return !CheckModelName(name).ok(); });
  return std::vector(names.begin(), names.end());
}

absl::StatusOr<ModelFolder> StoreLayout::Locate(std::string_view name) const {
  if (!CheckModelName(name).ok()) return NoModel(name);
  absl::StatusOr<ModelFolder> model = ReadModelFolder(name, root_ / name);
  // Asking costs a listing of the root, which a poll of many models must not do for each.
  if ((!model.ok() || VersionOfFolder(name)) && IsOneModel()) {
    return name == NameOfRoot() ? ReadModelAt(name, root_) : NoModel(name);
  }
  if (model.ok()) model->in_store = true;
  if (!absl::IsNotFound(model.status())) return model;
  const std::map<std::string, Path> files = LooseFiles();
  const auto file = files.find(std::string(name));
  return file == files.end() ? NoModel(name) : ReadModelAt(name, file->second);
}

std::vector<Finding> StoreLayout::IgnoredFiles() const {
  std::vector<Finding> findings;
  const absl::StatusOr<std::string> text = ReadTextFile(root_ / "config.json");
  if (text.ok() && absl::StrContains(*text, "model_config_list")) {
    FileFindings("config.json", findings)
        .Warning("config-ignored", "OpenVINO Model Server's config.json is not read",
                 "Models are named after their folders, and take the graph's shapes and layout. "
                 "A version policy goes in config.pbtxt");
  }
  return findings;
}

absl::StatusOr<Path> FindModelFile(const VersionSource& source, std::string_view preferred) {
  if (!source.loose_file.empty()) return source.loose_file;
  // An upload's main file was renamed, whatever its config calls it.
  const bool named = !preferred.empty() && !IsFile(source.folder / kManifestFile);
  Path usual = source.folder / (named ? preferred : kModelFile);
  if (IsFile(usual)) return usual;
  if (IsFile(usual / kModelFile)) return usual / kModelFile;
  if (named) return Invalid("default_model_filename is %s, which is missing", Quoted(preferred));
  const std::vector<std::string> files = OnnxFilesIn(source.folder);
  if (files.size() == 1) return source.folder / files[0];
  std::vector<std::string> found = files.empty() ? NamesIn(source.folder) : files;
  found.resize(std::min<size_t>(found.size(), 5));
  return Invalid("expected model.onnx or one other .onnx file, but the folder holds %s",
                 found.empty() ? "nothing" : absl::StrJoin(found, ", "));
}

Stamp StampOf(const VersionSource& source) {
  constexpr int kDepth = 3;
  Stamp stamp;
  AddToStamp(source.loose_file.empty() ? source.folder : source.loose_file, kDepth, stamp);
  return stamp;
}

Stamp StampOf(const ModelFolder& model, int64_t version) {
  const VersionSource& source = model.versions.at(version);
  Stamp stamp = StampOf(source);
  // Beside a file that has no folder of its own, only its namesakes count: its external data.
  const Path& folder = model.folder.empty() ? source.folder : model.folder;
  const std::string stem = model.folder.empty() ? source.loose_file.stem().native() : "";
  for (const std::string& name : NamesIn(folder)) {
    if (name.starts_with(stem) && !name.starts_with('.') && !HasOnnxSuffix(name) &&
        !VersionOfFolder(name)) {
      AddToStamp(folder / name, -1, stamp);
    }
  }
  return stamp;
}

}  // namespace onnxd
