// Keeps a cache equal to a bucket.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/sources/s3/bucket.h"
#include "server/sources/s3/cache.h"
#include "server/sources/s3/mirrors.h"
#include "server/store/mirror.h"

namespace onnxd::s3 {

class BucketMirror final : public Mirror {
 public:
  BucketMirror(std::string url, std::unique_ptr<Bucket> bucket, std::unique_ptr<Cache> cache,
               MirrorOptions options);
  ~BucketMirror() override { Stop(); }

  // As Mirrors::Start and Mirrors::Stop.
  absl::Status Start();
  void Stop() { stopping_ = true; }

  absl::Status Refresh(std::string_view name) override;
  absl::StatusOr<Hold> Verify(const ModelFolder& model, const VersionSource& version,
                              const RunControl& control) override;
  BucketCounts Counts() const override;

 private:
  using Clock = RunControl::Clock;

  // A group that could not be fetched. Polls try it less and less often, until its objects change.
  struct Failure {
    Listing objects;
    absl::Status status;
    int count = 0;
    Clock::time_point next_try;
  };

  // Lists the bucket, and updates the groups on which this listing and the last agree. Returns the
  // names of the others that have changed. Only an outage, or a failed listing, is an error.
  absl::StatusOr<std::set<std::string>> Sync() ABSL_EXCLUSIVE_LOCKS_REQUIRED(sync_mutex_);
  // Syncs a few times in quick succession, until no change is left.
  absl::Status SyncUntilSettled() ABSL_EXCLUSIVE_LOCKS_REQUIRED(sync_mutex_);
  absl::Status UpdateGroups(const std::vector<std::string>& names, const Groups& listed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(sync_mutex_);
  absl::Status UpdateGroup(const std::string& group, const Listing& objects) const;
  // Whether the cache holds this object, going by the index and the file's size.
  bool IsCurrent(const std::string& path, const Object& object, const CachedFiles& cached) const;
  absl::Status CheckCache() const;
  void Poll();

  const std::unique_ptr<Bucket> bucket_;
  const std::unique_ptr<Cache> cache_;
  const MirrorOptions options_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> reachable_ = false;
  const RunControl control_{.cancelled = &stopping_};

  absl::Mutex sync_mutex_;
  std::optional<Groups> last_listed_ ABSL_GUARDED_BY(sync_mutex_);
  std::vector<Reservation> listing_memory_ ABSL_GUARDED_BY(sync_mutex_);
  std::vector<std::string> last_ignored_ ABSL_GUARDED_BY(sync_mutex_);
  std::map<std::string, Failure> failures_ ABSL_GUARDED_BY(sync_mutex_);
  std::jthread poller_;
};

}  // namespace onnxd::s3
