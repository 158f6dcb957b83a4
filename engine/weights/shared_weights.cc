#include "engine/weights/shared_weights.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/synchronization/mutex.h"
#include "engine/tensor/tensor.h"
#include "engine/weights/packing_scope.h"

namespace onnxd {
namespace {

using Memory = std::shared_ptr<const void>;

// The size, and a hash of some of the bytes.
using Fingerprint = std::pair<int64_t, size_t>;

// Hashes 64 evenly spaced cache lines, so the cost does not grow with the weights.
Fingerprint FingerprintOf(const char* data, int64_t size) {
  constexpr int64_t kSamples = kMinSharedBytes / kAlignment;
  size_t hash = 0;
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t offset = (size - kAlignment) * i / (kSamples - 1);
    hash = absl::HashOf(hash, std::string_view(data + offset, kAlignment));
  }
  return {size, hash};
}

class WeightStore {
 public:
  static WeightStore& Get() {
    static auto* const store = new WeightStore;  // Outlives every static that holds a model.
    return *store;
  }

  // `size` is at least kMinSharedBytes.
  Memory Share(const Memory& memory, int64_t size) {
    const Fingerprint key = FingerprintOf(static_cast<const char*>(memory.get()), size);
    const auto entry = std::make_shared<Entry>(key, memory);
    // Bytes are compared with the lock released, so other loads may add copies in the meantime.
    std::vector<Memory> compared;
    while (NextCandidateOrAdd(entry, compared)) {
      const Memory& other = compared.back();
      if (other == memory || std::memcmp(other.get(), memory.get(), size) == 0) return other;
    }
    return {entry, memory.get()};
  }

 private:
  // Bounds the comparisons for a model with many weights that differ only in bytes that the
  // fingerprint does not sample.
  static constexpr size_t kMaxCopiesPerFingerprint = 32;

  // One stored copy, owned jointly by its users.
  struct Entry {
    Entry(Fingerprint fingerprint, Memory bytes)
        : key(std::move(fingerprint)), memory(std::move(bytes)) {}
    ~Entry() { Get().RemoveExpired(key); }

    Fingerprint key;
    Memory memory;
  };

  // Appends to `compared` a live copy that has the entry's fingerprint and is not in it yet. If
  // there is none, adds the entry to the store and returns false.
  bool NextCandidateOrAdd(const std::shared_ptr<Entry>& entry, std::vector<Memory>& compared)
      ABSL_LOCKS_EXCLUDED(mutex_) {
    // An Entry's destructor takes the lock, so no last reference may be dropped under it. The one
    // taken here moves into `compared`, which must not throw.
    compared.reserve(compared.size() + 1);
    const absl::MutexLock lock(mutex_);
    std::vector<std::weak_ptr<const void>>& copies = copies_[entry->key];
    for (const std::weak_ptr<const void>& weak : copies) {
      const auto is_this_copy = [&](const Memory& seen) {
        return !seen.owner_before(weak) && !weak.owner_before(seen);
      };
      if (std::ranges::any_of(compared, is_this_copy)) continue;
      if (Memory copy = weak.lock()) {
        compared.push_back(std::move(copy));
        return true;
      }
    }
    if (copies.size() < kMaxCopiesPerFingerprint) {
      copies.emplace_back(Memory(entry, entry->memory.get()));
    }
    return false;
  }

  void RemoveExpired(const Fingerprint& key) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(mutex_);
    const auto found = copies_.find(key);
    if (found == copies_.end()) return;
    std::erase_if(found->second, [](const auto& weak) { return weak.expired(); });
    if (found->second.empty()) copies_.erase(found);
  }

  absl::Mutex mutex_;
  absl::flat_hash_map<Fingerprint, std::vector<std::weak_ptr<const void>>> copies_
      ABSL_GUARDED_BY(mutex_);
};

bool IsWorthSharing(int64_t bytes) { return bytes >= kMinSharedBytes && PackingScope::IsActive(); }

}  // namespace

SharedWeights ShareWeights(const Buffer& packed) {
  if (!IsWorthSharing(packed.size())) return {packed.owner(), packed.size()};
  return {WeightStore::Get().Share(packed.owner(), packed.size()), packed.size()};
}

Tensor ShareWeights(const Tensor& constant) {
  // A view may start anywhere, but a caller that receives it in place of a Buffer expects
  // alignment.
  if (!constant.owns_elements() || constant.dtype() == DType::kString ||
      !IsWorthSharing(constant.byte_size()) ||
      reinterpret_cast<uintptr_t>(constant.data()) % kAlignment != 0) {
    return constant;
  }
  const Memory own(std::make_shared<Tensor>(constant), constant.data());
  const Memory shared = WeightStore::Get().Share(own, constant.byte_size());
  return Tensor::Borrow(constant.dtype(), constant.shape(), shared.get(), shared);
}

}  // namespace onnxd
