// Lists the top level of a model repository.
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
  // Both lists are sorted. An entry whose stat fails is classified by its name, so that the error
  // surfaces when the entry is read.
  std::vector<std::string> folders;
  std::vector<std::string> onnx_files;
};

// Lists a root, and keeps the listing while the root's fingerprint stays the same, for up to a
// second. So finding each of N models costs one listing, not N. Thread-safe.
class RootLister {
 public:
  // `model_name` is that of --model-name, or empty.
  RootLister(Path root, std::string model_name)
      : root_(std::move(root)), model_name_(std::move(model_name)) {}

  // Returns UNAVAILABLE if the root is missing, unreadable, or replaced by an empty folder, as
  // happens when a volume is unmounted. That never means that its models were deleted.
  absl::StatusOr<std::shared_ptr<const RootListing>> Get(bool may_reuse = true);

 private:
  using Clock = std::chrono::steady_clock;

  const Path root_;
  const std::string model_name_;

  absl::Mutex mutex_;
  std::shared_ptr<const RootListing> listing_ ABSL_GUARDED_BY(mutex_);
  // The root's fingerprint just before the cached listing, and when that fingerprint was first
  // seen.
  FileInfo info_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point unchanged_since_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point reusable_until_ ABSL_GUARDED_BY(mutex_);
  bool had_entries_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace onnxd
