#include "server/servables/generation/prefix_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace onnxd {
namespace {

// A model keeps this much, or half the size of its weights if that is more. The newest cache is
// kept even if it is larger, so that a long chat can go on.
constexpr int64_t kLeastMaxBytes = 256 << 20;
// Nor does it ever keep more than 1/4 of the budget.
constexpr int64_t kShareOfBudget = 4;
// A cache is handed over, not copied, if no more than this many of its tokens are then lost.
constexpr int64_t kMostLostTokens = 16;

}  // namespace

int64_t CommonPrefixLength(std::span<const int32_t> a, std::span<const int32_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

PrefixCache::PrefixCache(int64_t max_entries, int64_t weight_bytes, ModelStats& stats)
    : max_entries_(max_entries),
      max_bytes_(std::max(kLeastMaxBytes, weight_bytes / 2)),
      stats_(stats),
      reclaimable_(
          Reclaimable::Cost::kLow, [this] { return bytes(); },
          [this](int64_t wanted) { Release(wanted); }) {}

PrefixCache::~PrefixCache() { Release(std::numeric_limits<int64_t>::max()); }

void PrefixCache::Keep(std::vector<int32_t> tokens, std::unique_ptr<SequenceCache> cache) {
  const int64_t share = MemoryBudget() / kShareOfBudget;
  if (std::ssize(tokens) < kLeastReusedTokens || cache->bytes() > share) return;
  Entries dropped;
  const absl::MutexLock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    const int64_t common = CommonPrefixLength(entry->tokens, tokens);
    if (common == std::ssize(tokens)) return entries_.splice(entries_.end(), entries_, entry);
    if (common == std::ssize(entry->tokens)) MoveOut(entry, dropped);
  }
  Count(cache->bytes());
  entries_.push_back({std::move(tokens), std::move(cache)});
  while (entries_.size() > 1 &&
         (std::ssize(entries_) > max_entries_ || bytes_ > std::min(max_bytes_, share))) {
    MoveOut(entries_.begin(), dropped);
  }
}

std::unique_ptr<SequenceCache> PrefixCache::Reuse(std::span<const int32_t> tokens, int64_t least) {
  Entries taken;
  int64_t length = least - 1;
  {
    const absl::MutexLock lock(mutex_);
    auto best = entries_.end();
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      const int64_t common = CommonPrefixLength(entry->tokens, tokens);
      if (common <= length) continue;
      length = common;
      best = entry;
    }
    if (best == entries_.end()) return nullptr;
    MoveOut(best, taken);
  }
  Entry& entry = taken.front();
  if (std::ssize(entry.tokens) - length > kMostLostTokens) {
    if (auto copy = entry.cache->Fork(length); copy.ok()) {
      Keep(std::move(entry.tokens), std::move(entry.cache));
      return *std::move(copy);
    }
  }
  entry.cache->Truncate(length);
  return std::move(entry.cache);
}

void PrefixCache::MoveOut(Entries::iterator entry, Entries& to) {
  Count(-entry->cache->bytes());
  to.splice(to.end(), entries_, entry);
}

void PrefixCache::Count(int64_t bytes) {
  bytes_ += bytes;
  stats_.UpdateGeneration([&](GenerationTotals& totals) { totals.idle_cache_bytes += bytes; });
}

int64_t PrefixCache::bytes() {
  const absl::MutexLock lock(mutex_);
  return bytes_;
}

void PrefixCache::Release(int64_t bytes) {
  Entries dropped;
  const absl::MutexLock lock(mutex_);
  const int64_t before = bytes_;
  while (!entries_.empty() && before - bytes_ < bytes) MoveOut(entries_.begin(), dropped);
}

}  // namespace onnxd
