// The caches of finished sequences, kept for later prompts that begin with the same tokens.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/decoder.h"
#include "server/metrics/model_stats.h"

namespace onnxd {

// A shorter prefix is computed as fast as it is copied.
inline constexpr int64_t kLeastReusedTokens = 8;

int64_t CommonPrefixLength(std::span<const int32_t> a, std::span<const int32_t> b);

// The least recently used caches go first: when there are too many, or when anything in the process
// needs their memory. Thread-safe.
class PrefixCache {
 public:
  // `stats` must outlive this object.
  PrefixCache(int64_t max_entries, int64_t weight_bytes, ModelStats& stats);
  ~PrefixCache();

  // `tokens` are those that `cache` holds.
  void Keep(std::vector<int32_t> tokens, std::unique_ptr<SequenceCache> cache);

  // A cache of the longest prefix of `tokens` that is kept, or null if that is below `least`.
  std::unique_ptr<SequenceCache> Reuse(std::span<const int32_t> tokens, int64_t least);

 private:
  struct Entry {
    std::vector<int32_t> tokens;
    std::unique_ptr<SequenceCache> cache;
  };
  using Entries = std::list<Entry>;

  // Callers destroy `to` once they hold no lock, since freeing a large cache takes time.
  void MoveOut(Entries::iterator entry, Entries& to) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Count(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t bytes() ABSL_LOCKS_EXCLUDED(mutex_);
  void Release(int64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);

  const int64_t max_entries_;
  const int64_t max_bytes_;
  ModelStats& stats_;

  // Never held while memory is reserved, since a reservation may call Release.
  absl::Mutex mutex_;
  // The oldest is first.
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  const Reclaimable reclaimable_;
};

}  // namespace onnxd
