#include "engine/base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>

#include "absl/container/inlined_vector.h"
#include "engine/base/poison.h"
#include "engine/base/resources.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr int64_t kHugePage = 2 << 20;

struct MemoryTracker {
  std::atomic<int64_t> budget{AvailableMemory() / 10 * 9};
  std::atomic<int64_t> in_use{0};
  std::mutex mutex;
  std::set<const Reclaimable*> reclaimable;  // Guarded by `mutex`.

  bool Take(int64_t bytes) {
    int64_t used = in_use.load();
    do {
      if (bytes > budget.load() - used) return false;
    } while (!in_use.compare_exchange_weak(used, used + bytes));
    return true;
  }
};

MemoryTracker& Tracker() {
  static auto* const tracker = new MemoryTracker;  // Outlives every static that holds memory.
  return *tracker;
}

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

struct Block {
  Reservation reservation;
  std::unique_ptr<void, Free> memory;

  int64_t size() const { return reservation.bytes(); }
};

absl::StatusOr<Block> NewBlock(int64_t bytes) {
  ASSIGN_OR_RETURN(Reservation reservation, Reservation::Make(bytes));
  // Huge pages spare large blocks most of their page faults and TLB misses.
  const bool huge = bytes >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : kAlignment, std::max<int64_t>(bytes, 1)) != 0) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the system refused %s of memory", HumanBytes(bytes)));
  }
  if (huge) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return Block{std::move(reservation), std::unique_ptr<void, Free>(memory)};
}

}  // namespace

struct SpareBlocks::FreeList {
  // Smaller blocks stay with malloc anyway.
  static constexpr int64_t kLeastBytes = 128 << 10;
  static constexpr int64_t kMostBytes = 64 << 20;
  static constexpr size_t kMostBlocks = 16;

  // The latest block that is large enough, and at most twice that. It may have no memory.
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

}  // namespace

SpareBlocks::SpareBlocks() : free_list_(std::make_unique<FreeList>()) {}
SpareBlocks::~SpareBlocks() = default;

SpareBlocks::Use::Use(SpareBlocks& spares) : outermost_(active_free_list == nullptr) {
  if (outermost_) active_free_list = spares.free_list_.get();
}

SpareBlocks::Use::~Use() {
  if (outermost_) active_free_list = nullptr;
}

void SetMemoryBudget(int64_t bytes) { Tracker().budget = bytes; }
int64_t MemoryBudget() { return Tracker().budget; }
int64_t MemoryInUse() { return Tracker().in_use; }

absl::StatusOr<Reservation> Reservation::Make(int64_t bytes) {
  MemoryTracker& tracker = Tracker();
  bool taken = bytes >= 0 && tracker.Take(bytes);
  if (!taken && bytes >= 0 && bytes <= tracker.budget) {
    const std::lock_guard lock(tracker.mutex);
    for (const Reclaimable* memory : tracker.reclaimable) memory->Release();
    if (active_free_list != nullptr) *active_free_list = {};
    taken = tracker.Take(bytes);
  }
  if (!taken) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "needs %s of memory, but %s of the %s that --memory-budget allows are in use",
        HumanBytes(bytes), HumanBytes(tracker.in_use), HumanBytes(tracker.budget)));
  }
  Reservation reservation;
  reservation.bytes_ = bytes;
  return reservation;
}

Reservation::~Reservation() {
  if (bytes_ != 0) Tracker().in_use -= bytes_;
}

Reclaimable::Reclaimable(void (*release)(void*), void* owner) : release_(release), owner_(owner) {
  const std::lock_guard lock(Tracker().mutex);
  Tracker().reclaimable.insert(this);
}

Reclaimable::~Reclaimable() {
  const std::lock_guard lock(Tracker().mutex);
  Tracker().reclaimable.erase(this);
}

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
