// Tells when a version must be loaded again, without reading its files.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/files.h"

namespace onnxd {

// The files that a load read or looked for, each with the fingerprint that it had beforehand.
class UsedFiles {
 public:
  // Call this before reading the file. A missing file is recorded too. For a folder, only the fact
  // that it is a folder is recorded.
  absl::StatusOr<FileInfo> Add(const Path& path);
  // A folder whose list of entries matters. `info` is from before it was listed.
  void AddListing(const Path& folder, const FileInfo& info);

  // Follows a rename of a folder that holds some of the files.
  void Move(const Path& from, const Path& to);

  // Whether any file has changed, appeared or disappeared. A file whose stat fails counts as
  // unchanged, since an I/O error says nothing about its content.
  bool Changed() const;

  // Something other than a file that the load relied on, such as an ensemble's member. `changed`
  // must be thread-safe, and must not wait.
  void AddDependency(std::function<bool()> changed);
  bool DependencyChanged() const;

 private:
  struct Fingerprint {
    FileInfo info;
    bool is_listing = false;
  };

  std::map<Path, Fingerprint> files_;
  std::vector<std::function<bool()>> dependencies_;
};

}  // namespace onnxd
