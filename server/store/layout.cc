#include "server/store/layout.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/ensemble_folder.h"
#include "server/store/export_folder.h"
#include "server/store/findings.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"
#include "server/store/names.h"
#include "server/store/root_listing.h"
#include "server/store/used_files.h"

namespace onnxd {
namespace {

constexpr std::string_view kOnnxSuffix = ".onnx";

std::string_view Stem(std::string_view onnx_file) {
  return onnx_file.substr(0, onnx_file.size() - kOnnxSuffix.size());
}

// Whether the entry is a folder or may be one: a symlink whose target is unavailable, or an entry
// whose stat fails.
bool MayBeFolder(const Path& path) {
  const absl::StatusOr<FileInfo> info = Stat(path);
  if (!info.ok() || info->is_folder()) return true;
  if (info->type != FileType::kMissing) return false;
  const absl::StatusOr<FileInfo> link = StatLink(path);
  return !link.ok() || link->type != FileType::kMissing;
}

// Adds the files in `path`, and those in `depth` levels of folders below it.
void AddFiles(const Path& path, int depth, VersionSize& size) {
  const FileInfo info = Stat(path).value_or(FileInfo{});
  if (!info.is_folder()) {
    size.modified = std::max(size.modified, info.modified_ns / 1'000'000'000);
    size.bytes += info.bytes;
  } else if (depth >= 0) {
    for (const std::string& name : ListFolder(path).value_or(std::vector<std::string>())) {
      if (!name.starts_with('.')) AddFiles(path / name, depth - 1, size);
    }
  }
}

// Whether a folder without versions is one model whose graph is to be chosen at load: by its
// onnxd.json, or by nobody yet, which the load then reports.
absl::StatusOr<bool> ChoosesAtLoad(const Path& folder, bool has_usual_graph) {
  for (const Path& place : {folder, folder / kGraphFolder}) {
    ASSIGN_OR_RETURN(const FileInfo settings, Stat(place / kGraphSettingFile));
    if (settings.is_file()) return HoldsGraph(folder);
  }
  if (has_usual_graph) return false;
  return IsExportFolder(folder);
}

absl::Status NoModel(std::string_view name) {
  return absl::NotFoundError(absl::StrFormat("there is no model %s", Quoted(name)));
}

}  // namespace

int64_t PolicyVersion(const ModelFolder& model, int64_t pin) {
  if (model.versions.contains(pin)) return pin;
  return model.versions.empty() ? 0 : model.versions.rbegin()->first;
}

absl::StatusOr<ModelFolder> ReadModelFolder(std::string_view name, const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListFolder(folder));
  ModelFolder model{.name = std::string(name), .folder = folder};
  for (const std::string& entry : entries) {
    if (!std::ranges::all_of(entry, absl::ascii_isdigit) || !MayBeFolder(folder / entry)) continue;
    if (const std::optional<int64_t> version = VersionOfFolder(entry)) {
      model.versions[*version] = {.folder = folder / entry};
    } else {
      model.misnumbered.push_back(entry);
    }
  }
  const auto may_be_graph = [](const std::string& entry) {
    return HasOnnxSuffix(entry) || entry == kGraphFolder;
  };
  if ((!model.versions.empty() || !model.misnumbered.empty()) &&
      std::ranges::any_of(entries, may_be_graph)) {
    // An export may have numbered folders of its own, such as training checkpoints.
    ASSIGN_OR_RETURN(const bool is_export, IsExportFolder(folder));
    if (is_export) model = {.name = std::string(name), .folder = folder};
  }
  if (!model.versions.empty()) return model;
  const absl::StatusOr<Path> file = FindModelFile({.folder = folder}, "");
  if (IsIoError(file.status())) return file.status();
  // A set of graphs for generation is a model only with its task files.
  const bool has_usual_graph = file.ok() && (!IsGenerationGraph(file->native()) ||
                                             std::ranges::count_if(entries, HasOnnxSuffix) == 1);
  ASSIGN_OR_RETURN(const bool chooses_at_load, ChoosesAtLoad(folder, has_usual_graph));
  if (chooses_at_load) {
    model.versions[1] = WholeFolder(folder);
  } else if (has_usual_graph) {
    model.versions[1] = {.folder = folder, .loose_file = *file};
  } else if (model.misnumbered.empty()) {
    if (!std::ranges::binary_search(entries, kConfigFile)) return NoModel(name);
    // An ensemble's version folder is empty, and git and S3 drop empty folders.
    ASSIGN_OR_RETURN(const bool is_ensemble, HasEnsembleConfig(folder));
    if (is_ensemble) model.versions[1] = WholeFolder(folder);
  }
  return model;
}

absl::StatusOr<ModelFolder> ReadModelAt(std::string_view name, const Path& path) {
  ASSIGN_OR_RETURN(const FileInfo info, Stat(path));
  if (info.is_folder()) return ReadModelFolder(name, path);
  if (!info.is_file()) return NoModel(name);
  return ModelFolder{.name = std::string(name),
                     .versions = {{1, {.folder = path.parent_path(), .loose_file = path}}}};
}

StoreLayout::StoreLayout(const Path& root, std::string model_name)
    : model_name_(std::move(model_name)) {
  // Symlinks stay unresolved, since Kubernetes updates a volume by retargeting a symlink.
  std::error_code ignored;
  root_ = std::filesystem::absolute(root, ignored);
  while (root_.has_relative_path() && (!root_.has_filename() || root_.filename() == ".")) {
    root_ = root_.parent_path();
  }
  lister_ = std::make_shared<RootLister>(root_, model_name_);
}

absl::StatusOr<bool> StoreLayout::IsOneModel() const {
  ASSIGN_OR_RETURN(const auto listing, lister_->Get());
  return listing->one_model;
}

std::string StoreLayout::NameOfRoot() const {
  if (!model_name_.empty()) return model_name_;
  Path named = root_;
  const absl::StatusOr<FileInfo> info = Stat(root_);
  if (info.ok() ? info->is_file() : HasOnnxSuffix(root_.filename().native())) {
    named = root_.filename() == kModelFile ? root_.parent_path() : root_.stem();
    if (VersionOfFolder(named.filename().native()) && named.has_parent_path()) {
      named = named.parent_path();
    }
  }
  return CheckModelName(named.filename().native()).ok() ? named.filename().native() : "model";
}

bool StoreLayout::SoleFileUsesRootName(const RootListing& listing) const {
  const std::vector<std::string>& files = listing.onnx_files;
  return files.size() == 1 && (files[0] == kModelFile || !model_name_.empty());
}

absl::StatusOr<std::vector<std::string>> StoreLayout::Names() const {
  ASSIGN_OR_RETURN(const auto listing, lister_->Get(/*may_reuse=*/false));
  if (listing->one_model) return std::vector{NameOfRoot()};
  std::set<std::string> names(listing->folders.begin(), listing->folders.end());
  // Every ext4 volume has a lost+found, which only root may list.
  names.erase("lost+found");
  for (const std::string& file : listing->onnx_files) {
    names.emplace(SoleFileUsesRootName(*listing) ? NameOfRoot() : std::string(Stem(file)));
  }
  std::erase_if(names, [](const std::string& name) { return !CheckModelName(name).ok(); });
  return std::vector(names.begin(), names.end());
}

absl::StatusOr<ModelFolder> StoreLayout::Locate(std::string_view name) const {
  if (!CheckModelName(name).ok()) return NoModel(name);
  absl::StatusOr<ModelFolder> model = ReadModelFolder(name, root_ / name);
  if (model.ok()) model->in_store = true;
  // A folder named like a number, or "onnx", may instead be part of a root that is one model.
  if (model.ok() && !VersionOfFolder(name) && name != kGraphFolder) return model;
  ASSIGN_OR_RETURN(const auto listing, lister_->Get());
  if (listing->one_model) return name == NameOfRoot() ? ReadModelAt(name, root_) : NoModel(name);
  if (!absl::IsNotFound(model.status())) return model;
  ASSIGN_OR_RETURN(const FileInfo entry, StatLink(root_ / name));
  if (entry.type == FileType::kLink) {
    ASSIGN_OR_RETURN(const FileInfo target, Stat(root_ / name));
    if (target.type == FileType::kMissing) {
      return absl::UnavailableError("the model's folder is a link that leads nowhere");
    }
  }
  return LocateLooseFile(name, *listing);
}

absl::StatusOr<ModelFolder> StoreLayout::LocateLooseFile(std::string_view name,
                                                         const RootListing& listing) const {
  const std::vector<std::string>& files = listing.onnx_files;
  if (files.size() == 1) {
    if (name != (SoleFileUsesRootName(listing) ? NameOfRoot() : std::string(Stem(files[0])))) {
      return NoModel(name);
    }
    ASSIGN_OR_RETURN(ModelFolder model, ReadModelAt(name, root_ / files[0]));
    // Task files beside the root's only graph can belong to nothing else.
    ASSIGN_OR_RETURN(const bool has_task_files, HasTaskFiles(root_));
    if (has_task_files && model.folder.empty()) model.folder = root_;
    return model;
  }
  // The suffix may be in any letter case. Of those spellings, ".ONNX" sorts first and ".onnx" last.
  const std::string first = absl::StrCat(name, ".ONNX");
  for (auto file = std::ranges::upper_bound(files, absl::StrCat(name, kOnnxSuffix));
       file != files.begin() && *--file >= first;) {
    if (Stem(*file) == name) return ReadModelAt(name, root_ / *file);
  }
  return NoModel(name);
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

absl::StatusOr<Path> FindModelFile(const VersionSource& source, std::string_view preferred,
                                   UsedFiles* used) {
  UsedFiles unwanted;
  UsedFiles& files = used != nullptr ? *used : unwanted;
  if (!source.loose_file.empty()) {
    RETURN_IF_ERROR(files.Add(source.loose_file).status());
    return source.loose_file;
  }
  bool named = !preferred.empty();
  if (named) {
    // An upload's main file was renamed, whatever its config calls it.
    ASSIGN_OR_RETURN(const FileInfo manifest, files.Add(source.folder / kManifestFile));
    named = !manifest.is_file();
  }
  const Path usual = source.folder / (named ? preferred : kModelFile);
  for (const Path& path : {usual, usual / kModelFile}) {
    ASSIGN_OR_RETURN(const FileInfo info, files.Add(path));
    if (info.is_file()) return path;
  }
  if (named) return Invalid("default_model_filename is %s, which is missing", Quoted(preferred));
  return FindGraphIn(source.folder, "", files);
}

VersionSize SizeOf(const VersionSource& source) {
  constexpr int kDepth = 3;
  VersionSize size;
  AddFiles(source.loose_file.empty() ? source.folder : source.loose_file, kDepth, size);
  return size;
}

}  // namespace onnxd
