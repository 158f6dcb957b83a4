// The local copy of a bucket: a repository's folder, and an index of what each file should hold.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "engine/graph/run_context.h"
#include "server/sources/s3/keys.h"
#include "server/store/files.h"

namespace onnxd::s3 {

struct CachedFile {
  Object object;
  // Empty for a folder, and for a placeholder: a sparse file that is fetched when a load needs it.
  std::string sha256;
};

// By their paths in the repository.
using CachedFiles = std::map<std::string, CachedFile>;

// Files are not synced to disk: they are hashed before each use instead. Thread-safe.
class Cache {
 public:
  // Takes the first folder in `parent` for `identity` that no other process is using, and removes
  // what its index does not list. The repository's folder is called `name`.
  static absl::StatusOr<std::unique_ptr<Cache>> Open(const Path& parent, std::string_view identity,
                                                     std::string_view name);

  const Path& root() const { return root_; }
  // Whether it has ever been brought up to date.
  bool complete() const { return complete_; }

  std::set<std::string> GroupNames() const;
  CachedFiles Files(const std::string& group) const;

  // Whether the file has its hash.
  bool IsIntact(const std::string& path, const CachedFile& file, const RunControl& control) const;

  // An unused path on the cache's file system. The caller removes what it puts there.
  Path NewScratchPath();

  // Makes `wanted` the group's objects. `staged` are those that have changed, whose files are at
  // their paths under `scratch`. Each version is swapped whole, once nobody holds the group.
  absl::Status Commit(const std::string& group, const Listing& wanted, const CachedFiles& staged,
                      const Path& scratch, const RunControl& control);

  // Keeps Commit from changing the group until the result is released. Holding the group "" holds
  // them all.
  std::shared_ptr<void> Hold(const std::string& group);
  // Puts `scratch` in the place of a damaged file or a placeholder, whose group the caller holds.
  absl::Status Repair(const std::string& path, const CachedFile& file, const Path& scratch);

  // Writes the index, if it has changed.
  absl::Status Save(bool now_complete = false);

 private:
  void ReadIndex() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveStrays(const std::string& folder) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Path folder_;
  Path root_;
  File lock_;
  std::atomic<int64_t> scratch_paths_ = 0;
  std::atomic<bool> complete_ = false;

  mutable absl::Mutex mutex_;
  std::map<std::string, CachedFiles> groups_ ABSL_GUARDED_BY(mutex_);
  std::multiset<std::string> held_ ABSL_GUARDED_BY(mutex_);
  bool unsaved_ ABSL_GUARDED_BY(mutex_) = false;
};

// Makes a folder and its parents.
absl::Status MakeFolders(const Path& path);

}  // namespace onnxd::s3
