#include "server/store/upload.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/ensemble_folder.h"
#include "server/store/graph_choice.h"
#include "server/store/names.h"
#include "server/store/quick_checksum.h"
#include "server/store/staging.h"

namespace onnxd {
namespace {

// Renames one of an upload's files, in place of any that has the new name.
absl::Status Move(const Path& folder, const std::string& from, const std::string& to,
                  Manifest& manifest) {
  std::error_code error;
  std::filesystem::create_directories((folder / to).parent_path(), error);
  if (!error) std::filesystem::rename(folder / from, folder / to, error);
  if (error == std::errc::not_a_directory || error == std::errc::file_exists ||
      error == std::errc::is_a_directory || error == std::errc::directory_not_empty) {
    return Invalid("the file %s is stored as %s, but a folder or another file is in the way",
                   Quoted(from), Quoted(to));
  }
  if (error) {
    errno = error.value();
    return FileError("rename", from);
  }
  manifest[to] = manifest.extract(from).mapped();
  return absl::OkStatus();
}

// A stored version has its graph at the top, as model.onnx. The files beside the graph go with it:
// the rest of its set, external data, and task files, which outrank those at the top.
absl::Status MoveToTop(const Path& folder, const std::string& graph, Manifest& manifest) {
  const std::string prefix = graph.substr(0, graph.rfind('/') + 1);
  std::vector<std::string> beside;
  for (const auto& [path, hash] : manifest) {
    if (prefix.empty() || !path.starts_with(prefix) || HasOnnxSuffix(path)) continue;
    const std::string name = path.substr(prefix.size());
    const bool stays = name == kConfigFile || name.starts_with(kSamplePrefix) ||
                       (name == kGraphSettingFile && manifest.contains(name));
    if (!stays && path != graph) beside.push_back(name);
  }
  const auto has = [&](std::string_view path) { return manifest.contains(std::string(path)); };
  for (const auto& [path, name] : CompanionsOf(graph, has).names()) {
    if (path != name) RETURN_IF_ERROR(Move(folder, path, name, manifest));
  }
  if (graph != kModelFile) RETURN_IF_ERROR(Move(folder, graph, std::string(kModelFile), manifest));
  // Shorter paths go first, so that onnx/onnx/a finds the place of onnx/a free.
  std::ranges::sort(beside, {}, [](const std::string& name) { return name.size(); });
  for (const std::string& name : beside) {
    RETURN_IF_ERROR(Move(folder, prefix + name, name, manifest));
  }
  return absl::OkStatus();
}

}  // namespace

struct Upload::OpenFile {
  std::string path;
  File file;
  Sha256 hash;
  QuickChecksum checksum;
};

Upload::Upload(std::string model_name, std::unique_ptr<StagingFolder> folder,
               const UploadLimits& limits, std::shared_ptr<void> slot)
    : model_name_(std::move(model_name)),
      limits_(limits),
      slot_(std::move(slot)),
      folder_(std::move(folder)) {}

Upload::~Upload() {
  if (!on_abandoned_) return;
  status_.Update(absl::CancelledError("the files did not arrive whole"));
  on_abandoned_(status_);
}

void Upload::OnAbandoned(std::function<void(const absl::Status&)> notify) {
  on_abandoned_ = std::move(notify);
}

absl::Status Upload::Announce(int64_t total_bytes) {
  if (status_.ok() && total_bytes > limits_.max_upload_bytes) {
    status_ = absl::ResourceExhaustedError(
        absl::StrFormat("the upload is larger than the %d bytes that --max-upload-bytes allows",
                        limits_.max_upload_bytes));
  }
  return status_;
}

absl::Status Upload::BeginFile(std::string_view path) {
  if (status_.ok()) status_ = Open(path);
  return status_;
}

absl::Status Upload::Append(std::string_view bytes) {
  if (status_.ok()) status_ = Write(bytes);
  return status_;
}

absl::Status Upload::Finish() {
  on_abandoned_ = nullptr;
  status_.Update(Close());
  if (status_.ok()) status_ = NameMainFile();
  return status_;
}

absl::StatusOr<std::unique_ptr<StagingFolder>> Upload::ReleaseFolder() {
  RETURN_IF_ERROR(Close());
  return std::move(folder_);
}

absl::Status Upload::Open(std::string_view path) {
  RETURN_IF_ERROR(Close());
  ASSIGN_OR_RETURN(std::string clean, CleanRelativePath(path));
  if (manifest_.contains(clean)) return Invalid("the file %s was sent twice", Quoted(clean));
  if (std::ssize(manifest_) >= limits_.max_upload_files) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the upload has more than the %s that --max-upload-files allows",
                        Counted(limits_.max_upload_files, "file")));
  }
  const Path target = folder_->path() / clean;
  std::error_code error;
  std::filesystem::create_directories(target.parent_path(), error);
  if (error == std::errc::not_a_directory || error == std::errc::file_exists || IsFolder(target)) {
    return Invalid("the file %s uses one name for both a file and a folder", Quoted(clean));
  }
  if (error) {
    errno = error.value();
    return FileError("create", target.parent_path());
  }
  ASSIGN_OR_RETURN(File file, File::Open(target, O_WRONLY | O_CREAT | O_EXCL));
  file_ = std::make_unique<OpenFile>(OpenFile{.path = std::move(clean), .file = std::move(file)});
  return absl::OkStatus();
}

absl::Status Upload::Write(std::string_view bytes) {
  if (file_ == nullptr) RETURN_IF_ERROR(Open(kModelFile));
  bytes_ += std::ssize(bytes);
  RETURN_IF_ERROR(Announce(bytes_));
  file_->hash.Add(bytes);
  file_->checksum.Add(bytes);
  return file_->file.Write(bytes);
}

absl::Status Upload::Close() {
  if (file_ == nullptr) return absl::OkStatus();
  manifest_[file_->path] = file_->hash.Hex();
  file_->checksum.Attach(file_->file, manifest_[file_->path]);
  return std::exchange(file_, nullptr)->file.Close();
}

absl::Status Upload::NameMainFile() {
  if (manifest_.empty()) {
    // An empty file lets the importer report the empty model, as it does for `onnxd check`.
    RETURN_IF_ERROR(Open(kModelFile));
    RETURN_IF_ERROR(Close());
  }
  std::vector<std::string> paths;
  for (const auto& [path, hash] : manifest_) paths.push_back(path);
  if (std::ranges::none_of(paths, HasOnnxSuffix)) {
    ASSIGN_OR_RETURN(const bool is_ensemble, HasEnsembleConfig(folder_->path()));
    if (is_ensemble) return absl::OkStatus();
  }
  std::string setting;
  if (paths.size() > 1) {
    ASSIGN_OR_RETURN(setting, ReadGraphSetting(folder_->path()));
  } else if (!absl::StrContains(paths[0], '/')) {
    // A lone file is the graph, whatever its name.
    setting = paths[0];
  }
  ASSIGN_OR_RETURN(std::string genai_config, ReadGenAiConfig(folder_->path()));
  ASSIGN_OR_RETURN(const std::string graph, ChooseGraph(paths, setting, std::move(genai_config)));
  return MoveToTop(folder_->path(), graph, manifest_);
}

}  // namespace onnxd
