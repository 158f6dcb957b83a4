// Tells when a version must be loaded again, without reading its files.
#pragma once

#include <map>

#include "absl/status/statusor.h"
#include "server/store/files.h"

namespace onnxd {

// The files that a load read or looked for, each with the fingerprint that it had beforehand.
class UsedFiles {
 public:
  // Call it before reading the file. That a file is missing is recorded too. Of a folder, only its
  // being one counts.
  absl::StatusOr<FileInfo> Add(const Path& path);
  // A folder whose list of entries matters. `info` is from before it was listed.
  void AddListing(const Path& folder, const FileInfo& info);

  // Follows a rename of a folder that holds some of the files.
  void Move(const Path& from, const Path& to);

  // Whether any has changed, appeared or gone. One that cannot be examined counts as unchanged,
  // since an I/O error says nothing about it.
  bool Changed() const;

 private:
  struct Fingerprint {
    FileInfo info;
    bool is_listing = false;
  };

  std::map<Path, Fingerprint> files_;
};

}  // namespace onnxd
