// File operations for the store: errors are returned as statuses, and writes survive a crash.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace onnxd {

using Path = std::filesystem::path;

// "cannot <action> <file>: <reason>" for errno. A full disk is RESOURCE_EXHAUSTED, a missing file
// NOT_FOUND, a permission error FAILED_PRECONDITION, and any other error UNAVAILABLE. It
// gives the file's name without its folders, since these messages reach clients.
absl::Status FileError(std::string_view action, const Path& path);

// Whether a read failed for a reason other than the file's absence or its content.
inline bool IsIoError(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsFailedPrecondition(status);
}

enum class FileType : uint8_t { kMissing, kFile, kFolder, kLink, kOther };

struct FileInfo {
  FileType type = FileType::kMissing;
  int64_t bytes = 0;
  uint64_t device = 0;
  uint64_t inode = 0;
  // Nanoseconds since the Unix epoch.
  int64_t modified_ns = 0;
  int64_t status_changed_ns = 0;
  // A hash of the permissions, the owner and the number of hard links.
  size_t attributes = 0;

  bool is_file() const { return type == FileType::kFile; }
  bool is_folder() const { return type == FileType::kFolder; }
  bool operator==(const FileInfo&) const = default;
};

// A missing file is not an error: it gives FileType::kMissing. An error means that the file's state
// is unknown. Stat follows symlinks.
absl::StatusOr<FileInfo> Stat(const Path& path);
absl::StatusOr<FileInfo> StatLink(const Path& path);

class File {
 public:
  // `flags` are open(2)'s. Opening never waits, not even for a pipe.
  static absl::StatusOr<File> Open(const Path& path, int flags);

  File() = default;
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(path_, other.path_);
    return *this;
  }
  ~File();

  absl::Status Write(std::string_view bytes);
  absl::Status Sync();
  // Whoever writes must call this: NFS and quotas report a failed write only here.
  absl::Status Close();

  // Takes an exclusive lock across threads, processes and hosts, which is released when this object
  // is destroyed or the process exits. The file must be open for writing.
  absl::Status Lock();
  bool TryLock();

  int fd() const { return fd_; }

 private:
  int fd_ = -1;
  Path path_;
};

// Hands a regular file to `consume` piece by piece, and stops at its first error.
absl::Status ReadInPieces(const Path& path,
                          absl::FunctionRef<absl::Status(std::string_view)> consume);
absl::StatusOr<std::string> ReadFile(const Path& path, int64_t max_bytes);
absl::Status WriteFile(const Path& path, std::string_view bytes);

// Normalizes text from an editor: drops the byte-order mark, and converts every kind of line ending
// to "\n".
absl::StatusOr<std::string> CleanText(std::string_view bytes);
absl::StatusOr<std::string> ReadTextFile(const Path& path);

// Makes a file, or a folder's list of entries, durable.
absl::Status SyncPath(const Path& path);
// Makes the folder if it is missing, durably. Its parent must exist.
absl::Status EnsureFolder(const Path& path);
// After a crash at any moment, `path` has either its old content or the new. `scratch` is a file on
// the same file system that nobody else is using.
absl::Status ReplaceFile(const Path& path, std::string_view bytes, const Path& scratch);

// These follow symlinks, and return false on an I/O error, so never unload a model based on their
// result.
bool IsFile(const Path& path);
bool IsFolder(const Path& path);

// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path);

// Removes a directory tree, ignoring errors. Does not follow symlinks.
void RemoveTree(const Path& path);

}  // namespace onnxd
