#include "server/store/upload.h"

#include <fcntl.h>

#include <cerrno>
#include <vector>

#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"
#include "server/store/staging.h"

namespace onnxd {

struct Upload::OpenFile {
  std::string path;
  File file;
  Sha256 hash;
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
  return file_->file.Write(bytes);
}

absl::Status Upload::Close() {
  if (file_ == nullptr) return absl::OkStatus();
  manifest_[file_->path] = file_->hash.Hex();
  return std::exchange(file_, nullptr)->file.Close();
}

absl::Status Upload::NameMainFile() {
  if (manifest_.empty()) {
    // An empty file lets the importer report the empty model, as it does for `onnxd check`.
    RETURN_IF_ERROR(Open(kModelFile));
    RETURN_IF_ERROR(Close());
  }
  const std::string main(kModelFile);
  if (manifest_.contains(main)) return absl::OkStatus();
  std::vector<std::string> candidates;
  for (const auto& [path, hash] : manifest_) {
    const bool is_model = manifest_.size() == 1 || absl::EndsWithIgnoreCase(path, ".onnx");
    if (is_model && !absl::StrContains(path, '/')) candidates.push_back(path);
  }
  if (candidates.size() != 1 || IsFolder(folder_->path() / main)) {
    return Invalid("expected a file named model.onnx, or just one .onnx file, but %d of %s are",
                   candidates.size(), Counted(std::ssize(manifest_), "file"));
  }
  const Path from = folder_->path() / candidates[0];
  if (rename(from.c_str(), (folder_->path() / main).c_str()) != 0) return FileError("rename", from);
  manifest_[main] = manifest_.extract(candidates[0]).mapped();
  return absl::OkStatus();
}

}  // namespace onnxd
