// What the top of a model repository holds.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/store/files.h"

namespace onnxd {

struct RootListing {
  // Whether the root is itself one model: a file, or a folder of version folders.
  bool one_model = false;
  // Both are sorted. An entry that cannot be examined is taken for what its name suggests, so that
  // the error shows when it is read.
  std::vector<std::string> folders;
  std::vector<std::string> onnx_files;
};

// Lists a root, and keeps the listing while the root's fingerprint stays the same, for up to a
// second. So finding each of N models costs one listing, not N. Thread-safe.
class RootLister {
 public:
  explicit RootLister(Path root) : root_(std::move(root)) {}

  // UNAVAILABLE if the root is out of reach, as a volume may be: missing, unreadable, or replaced
  // by an empty folder such as its mount point. That never means that its models were deleted.
  absl::StatusOr<std::shared_ptr<const RootListing>> Get(bool may_reuse = true);

 private:
  using Clock = std::chrono::steady_clock;

  const Path root_;

  absl::Mutex mutex_;
  std::shared_ptr<const RootListing> listing_ ABSL_GUARDED_BY(mutex_);
  // The root as it was just before that listing, and when it was first seen so.
  FileInfo info_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point unchanged_since_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point reusable_until_ ABSL_GUARDED_BY(mutex_);
  bool had_entries_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace onnxd
