#include "engine/base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <set>

#include "absl/container/inlined_vector.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/evictor.h"
#include "engine/base/poison.h"
#include "engine/base/reservation_watch.h"
#include "engine/base/resources.h"
#include "engine/base/setting_names.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr int64_t kHugePage = 2 << 20;

class MemoryTracker {
 public:
  std::atomic<int64_t> budget{AvailableMemory() / 10 * 9};
  // In a cache line of its own, since every reservation writes it.
  alignas(kAlignment) std::atomic<int64_t> in_use{0};
  // The bytes that may still be reserved before the watch's next check.
  std::atomic<int64_t> until_check{INT64_MAX};

  // One addition, which never has to be retried however many threads compete.
  bool Take(int64_t bytes) {
    if (Shortfall(bytes) > 0) return false;
    if (in_use.fetch_add(bytes) <= budget - bytes) return true;
    in_use -= bytes;
    return false;
  }

  // Take, after freeing enough of the reclaimable memory.
  bool ReclaimAndTake(int64_t bytes) {
    const absl::MutexLock lock(mutex_);
    if (!CanCover(Shortfall(bytes))) return false;
    for (Owners& owners : owners_) {
      // Rotate through the owners, so that the same one does not always lose its memory.
      for (size_t i = 0; i < owners.all.size(); ++i) {
        if (Take(bytes)) return true;
        auto next = owners.all.upper_bound(owners.last_released);
        if (next == owners.all.end()) next = owners.all.begin();
        owners.last_released = *next;
        (*next)->Release(std::max<int64_t>(Shortfall(bytes), 0));
      }
    }
    return Take(bytes);
  }

  int64_t ReclaimableBytes() {
    const absl::MutexLock lock(mutex_);
    int64_t bytes = 0;
    for (const Owners& owners : owners_) {
      for (const Reclaimable* memory : owners.all) bytes += memory->held();
    }
    return bytes;
  }

  void SetEvictor(std::weak_ptr<Evictor> evictor) {
    const absl::MutexLock lock(evictor_mutex_);
    evictor_ = std::move(evictor);
    has_evictor_ = true;
  }

  std::shared_ptr<Evictor> evictor() {
    if (!has_evictor_) return nullptr;
    const absl::MutexLock lock(evictor_mutex_);
    return evictor_.lock();
  }

  void Watch(int64_t (*check)()) {
    const absl::MutexLock lock(check_mutex_);
    check_ = check;
    until_check = 0;
  }

  // Call this after taking `bytes`.
  void CheckIfDue(int64_t bytes) {
    if (until_check.fetch_sub(bytes, std::memory_order_relaxed) >= bytes) return;
    // Network threads make small reservations, and should not queue behind a check.
    constexpr int64_t kWaitsFromBytes = 1 << 20;
    if (bytes >= kWaitsFromBytes) {
      check_mutex_.lock();
    } else if (!check_mutex_.try_lock()) {
      return;
    }
    // What is reserved during the check is charged to its result.
    if (const int64_t left = until_check; left < 0) {
      until_check -= left;
      until_check += check_ == nullptr ? INT64_MAX : check_();
    }
    check_mutex_.unlock();
  }

  void Add(const Reclaimable* memory, Reclaimable::Cost cost) {
    const absl::MutexLock lock(mutex_);
    owners_[static_cast<size_t>(cost)].all.insert(memory);
  }
  void Remove(const Reclaimable* memory, Reclaimable::Cost cost) {
    const absl::MutexLock lock(mutex_);
    owners_[static_cast<size_t>(cost)].all.erase(memory);
  }

 private:
  struct Owners {
    std::set<const Reclaimable*> all;
    // Only compared: it may have been destroyed.
    const Reclaimable* last_released = nullptr;
  };

  int64_t Shortfall(int64_t bytes) const { return bytes - (budget - in_use); }

  bool CanCover(int64_t shortfall) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const Owners& owners : owners_) {
      for (const Reclaimable* memory : owners.all) {
        if (shortfall <= 0) return true;
        shortfall -= memory->held();
      }
    }
    return shortfall <= 0;
  }

  alignas(kAlignment) absl::Mutex mutex_;
  // By Reclaimable::Cost.
  std::array<Owners, 2> owners_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_evictor_ = false;
  absl::Mutex evictor_mutex_;
  std::weak_ptr<Evictor> evictor_ ABSL_GUARDED_BY(evictor_mutex_);
  absl::Mutex check_mutex_;
  int64_t (*check_)() ABSL_GUARDED_BY(check_mutex_) = nullptr;
};

MemoryTracker& Tracker() {
  static auto* const tracker = new MemoryTracker;  // Outlives every static that holds memory.
  return *tracker;
}

struct Free {
  void operator()(void* memory) const {
    // The advice would outlive the block. A small block that malloc later puts there would then
    // make 2 MiB resident, of which malloc knows nothing and so never returns.
    if (huge_bytes > 0) madvise(memory, huge_bytes, MADV_NOHUGEPAGE);
    std::free(memory);
  }

  // The part that was advised to use huge pages.
  int64_t huge_bytes;
};

struct Block {
  Reservation reservation;
  std::unique_ptr<void, Free> memory;

  int64_t size() const { return reservation.bytes(); }
};

absl::StatusOr<Block> NewBlock(int64_t bytes) {
  ASSIGN_OR_RETURN(Reservation reservation, Reservation::Make(bytes));
  // Huge pages spare large blocks most of their page faults and TLB misses.
  const int64_t huge_bytes = bytes / kHugePage * kHugePage;
  const bool huge = huge_bytes > 0;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : kAlignment, std::max<int64_t>(bytes, 1)) != 0) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the system refused %s of memory", HumanBytes(bytes)));
  }
  if (huge) madvise(memory, huge_bytes, MADV_HUGEPAGE);
  return Block{std::move(reservation), std::unique_ptr<void, Free>(memory, {huge_bytes})};
}

}  // namespace

struct SpareBlocks::FreeList {
  // Smaller blocks stay with malloc anyway.
  static constexpr int64_t kLeastBytes = 128 << 10;
  static constexpr int64_t kMostBytes = 64 << 20;
  static constexpr size_t kMostBlocks = 16;

  // The latest block that is large enough, and at most twice that. Returns an empty block if there
  // is none.
  Block Take(int64_t bytes) {
    for (size_t i = blocks.size(); bytes >= kLeastBytes && i-- > 0;) {
      if (blocks[i].size() < bytes || blocks[i].size() / 2 > bytes) continue;
      Unpoison(blocks[i].memory.get(), bytes);
      return Remove(i);
    }
    return {};
  }

  void Keep(Block block) {
    if (block.size() < kLeastBytes || block.size() > kMostBytes) return;
    while (blocks.size() == kMostBlocks || held + block.size() > kMostBytes) Remove(0);
    Poison(block.memory.get(), block.size());
    held += block.size();
    blocks.push_back(std::move(block));
  }

  Block Remove(size_t index) {
    Block block = std::move(blocks[index]);
    blocks.erase(blocks.begin() + index);
    held -= block.size();
    return block;
  }

  // Oldest first. Keep runs in a destructor, so this never allocates.
  absl::InlinedVector<Block, kMostBlocks> blocks;
  int64_t held = 0;
};

namespace {

thread_local SpareBlocks::FreeList* active_free_list = nullptr;

struct SharedBlock {
  ~SharedBlock() {
    if (active_free_list != nullptr) active_free_list->Keep(std::move(block));
  }

  Block block;
};

// Frees spare blocks, then reclaimable memory, and then idle models, until `bytes` can be taken.
bool MakeRoomAndTake(int64_t bytes) {
  MemoryTracker& tracker = Tracker();
  const std::shared_ptr<Evictor> evictor = tracker.evictor();
  do {
    if (active_free_list != nullptr) *active_free_list = {};
    if (tracker.ReclaimAndTake(bytes)) return true;
  } while (evictor != nullptr && evictor->EvictOne());
  return false;
}

}  // namespace

SpareBlocks::SpareBlocks() : free_list_(std::make_unique<FreeList>()) {}
SpareBlocks::~SpareBlocks() = default;

int64_t SpareBlocks::bytes() const { return free_list_->held; }

SpareBlocks::Use::Use(SpareBlocks& spares) : outermost_(active_free_list == nullptr) {
  if (outermost_) active_free_list = spares.free_list_.get();
}

SpareBlocks::Use::~Use() {
  if (outermost_) active_free_list = nullptr;
}

void SetMemoryBudget(int64_t bytes) { Tracker().budget = bytes; }
int64_t MemoryBudget() { return Tracker().budget; }
int64_t MemoryInUse() { return Tracker().in_use; }
void WatchReservations(int64_t (*check)()) { Tracker().Watch(check); }
void SetEvictor(std::weak_ptr<Evictor> evictor) { Tracker().SetEvictor(std::move(evictor)); }

int64_t ObtainableMemory() {
  const std::shared_ptr<Evictor> evictor = Tracker().evictor();
  return MemoryBudget() - MemoryInUse() + (evictor != nullptr ? evictor->EvictableBytes() : 0);
}

int64_t ReclaimableMemory() { return Tracker().ReclaimableBytes(); }

absl::StatusOr<Reservation> Reservation::Make(int64_t bytes) {
  MemoryTracker& tracker = Tracker();
  bool taken = bytes == 0;
  if (bytes > 0 && bytes <= tracker.budget) {
    taken = tracker.Take(bytes) || MakeRoomAndTake(bytes);
  }
  // The server tells these two apart by their words: it waits for memory only after the second.
  if (!taken && (bytes < 0 || bytes > tracker.budget)) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("needs %s of memory, more than the %s that %s allows", HumanBytes(bytes),
                        HumanBytes(tracker.budget), SettingName(Setting::kMemoryBudget)));
  }
  if (!taken) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("needs %s of memory, but %s of the %s that %s allows are in use",
                        HumanBytes(bytes), HumanBytes(tracker.in_use), HumanBytes(tracker.budget),
                        SettingName(Setting::kMemoryBudget)));
  }
  Reservation reservation;
  reservation.bytes_ = bytes;
  if (bytes > 0) tracker.CheckIfDue(bytes);
  return reservation;
}

Reservation::~Reservation() {
  if (bytes_ != 0) Tracker().in_use -= bytes_;
}

Reclaimable::Reclaimable(Cost cost, std::function<int64_t()> held,
                         std::function<void(int64_t)> release)
    : cost_(cost), held_(std::move(held)), release_(std::move(release)) {
  Tracker().Add(this, cost_);
}

Reclaimable::Reclaimable(void (*release)(void*), void* owner)
    : Reclaimable(Cost::kLow, MemoryInUse, [release, owner](int64_t) { release(owner); }) {}

Reclaimable::~Reclaimable() { Tracker().Remove(this, cost_); }

absl::StatusOr<Buffer> Buffer::Allocate(int64_t bytes) {
  auto shared = std::make_shared<SharedBlock>();
  if (active_free_list != nullptr) shared->block = active_free_list->Take(bytes);
  if (shared->block.memory == nullptr) {
    ASSIGN_OR_RETURN(shared->block, NewBlock(bytes));
  }
  Buffer buffer;
  buffer.memory_ = std::shared_ptr<void>(shared, shared->block.memory.get());
  buffer.size_ = bytes;
  return buffer;
}

}  // namespace onnxd
