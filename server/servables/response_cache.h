// Triton's response cache: replies that are given again to equal requests.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "server/servables/servable.h"

namespace onnxd {

// One for the server. The least recently used entries make way for new ones, and for anything else
// that needs the memory budget. Thread-safe.
class ResponseCache {
 public:
  // All that a reply depends on.
  struct Key {
    // Servable::cache_id of the model and then, for an ensemble, of its members.
    std::vector<uint64_t> models;
    // By name.
    std::vector<NamedValue> inputs;
    std::vector<RequestedOutput> outputs;
    TaskOptions task;
    bool in_graph_shapes = false;
    size_t hash = 0;
  };

  explicit ResponseCache(int64_t capacity_bytes);

  // The key borrows what the request borrows.
  static Key KeyOf(const InferRequest& request, std::vector<uint64_t> models);
  std::optional<InferResult> Find(const Key& key);
  // Copies both, or does nothing if they do not fit.
  void Insert(Key key, const InferResult& result);
  // Drops the entries of one load of a model.
  void Drop(uint64_t model);

  int64_t bytes() const { return bytes_; }

 private:
  struct Entry;
  using Entries = std::list<std::shared_ptr<const Entry>>;

  // Drops the oldest entries until at most `bytes` are left.
  void ShrinkTo(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entries::iterator Erase(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t capacity_bytes_;
  // Written under mutex_.
  std::atomic<int64_t> bytes_ = 0;
  // No memory may be reserved under it, since that can call back to free entries.
  absl::Mutex mutex_;
  // The least recently used comes first.
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  // A key that collides with another replaces it.
  absl::flat_hash_map<size_t, Entries::iterator> by_hash_ ABSL_GUARDED_BY(mutex_);
  const Reclaimable reclaimable_;
};

}  // namespace onnxd
