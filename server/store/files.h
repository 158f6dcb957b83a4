// Files, as the store needs them: errors as values, and writes that survive a crash.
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
// NOT_FOUND, and one that may not be touched FAILED_PRECONDITION. It gives the file's name without
// its folders, since these messages reach clients.
absl::Status FileError(std::string_view action, const Path& path);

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

  // An exclusive lock among threads, processes and hosts, which ends with this object or its
  // process. The file must be open for writing.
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

// Text as editors save it, without a byte-order mark and with "\n" for every kind of line end.
absl::StatusOr<std::string> CleanText(std::string_view bytes);
absl::StatusOr<std::string> ReadTextFile(const Path& path);

// Makes a file, or a folder's list of entries, durable.
absl::Status SyncPath(const Path& path);
// Makes the folder if it is missing, durably. Its parent must exist.
absl::Status EnsureFolder(const Path& path);
// After a crash at any moment, `path` has either its old content or the new. `scratch` is a file on
// the same file system that nobody else is using.
absl::Status ReplaceFile(const Path& path, std::string_view bytes, const Path& scratch);

// These follow links, but for IsLink, and take an error for "no".
bool IsFile(const Path& path);
bool IsFolder(const Path& path);
bool IsLink(const Path& path);

// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path);

// Removes what it can, and follows no link.
void RemoveTree(const Path& path);

}  // namespace onnxd
