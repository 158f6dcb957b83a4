#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/store/files.h"

namespace onnxd {

// A hidden folder for files that are not published yet. It is locked while it lives, which is how
// other processes tell it from the leftover of a crash.
class StagingFolder {
 public:
  static absl::StatusOr<std::unique_ptr<StagingFolder>> Create(const Path& parent);

  StagingFolder(Path holder, File lock);
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder();

  // The folder to fill. Publishing renames it.
  const Path& path() const { return path_; }

 private:
  Path holder_;
  Path path_;
  File lock_;
};

// Hides `victim` in one durable step, by renaming it into `parent`, and then removes
// it. It needs no free space.
absl::Status Discard(const Path& victim, const Path& parent);

// Removes what uploads and deletes left in `parent` when their process died.
void RemoveLeftovers(const Path& parent);

}  // namespace onnxd
