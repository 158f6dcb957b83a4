#include "engine/base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>

#include "engine/base/resources.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr int64_t kHugePage = 2 << 20;

struct Ledger {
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

Ledger& TheLedger() {
  static auto* const ledger = new Ledger;  // Outlives every static that holds memory.
  return *ledger;
}

struct Block {
  Reservation reservation;
  void* memory = nullptr;

  ~Block() { std::free(memory); }
};

}  // namespace

void SetMemoryBudget(int64_t bytes) { TheLedger().budget = bytes; }
int64_t MemoryBudget() { return TheLedger().budget; }
int64_t MemoryInUse() { return TheLedger().in_use; }

absl::StatusOr<Reservation> Reservation::Make(int64_t bytes) {
  Ledger& ledger = TheLedger();
  bool taken = bytes >= 0 && ledger.Take(bytes);
  if (!taken && bytes >= 0 && bytes <= ledger.budget) {
    const std::lock_guard lock(ledger.mutex);
    for (const Reclaimable* memory : ledger.reclaimable) memory->Release();
    taken = ledger.Take(bytes);
  }
  if (!taken) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "needs %s of memory, but %s of the %s that --memory-budget allows are in use",
        HumanBytes(bytes), HumanBytes(ledger.in_use), HumanBytes(ledger.budget)));
  }
  Reservation reservation;
  reservation.bytes_ = bytes;
  return reservation;
}

Reservation::~Reservation() {
  if (bytes_ != 0) TheLedger().in_use -= bytes_;
}

Reclaimable::Reclaimable(void (*release)(void*), void* owner) : release_(release), owner_(owner) {
  const std::lock_guard lock(TheLedger().mutex);
  TheLedger().reclaimable.insert(this);
}

Reclaimable::~Reclaimable() {
  const std::lock_guard lock(TheLedger().mutex);
  TheLedger().reclaimable.erase(this);
}

absl::StatusOr<Buffer> Buffer::Allocate(int64_t bytes) {
  auto block = std::make_shared<Block>();
  ASSIGN_OR_RETURN(block->reservation, Reservation::Make(bytes));
  // Huge pages spare large blocks most of their page faults and TLB misses.
  const bool huge = bytes >= kHugePage;
  if (posix_memalign(&block->memory, huge ? kHugePage : kAlignment, std::max<int64_t>(bytes, 1)) !=
      0) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the system refused %s of memory", HumanBytes(bytes)));
  }
  if (huge) madvise(block->memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  Buffer buffer;
  buffer.memory_ = std::shared_ptr<void>(block, block->memory);
  buffer.size_ = bytes;
  return buffer;
}

}  // namespace onnxd
