#include "server/common/allocator.h"

#ifdef ONNXD_JEMALLOC

#include <jemalloc/jemalloc.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/reservation_watch.h"

// A thread purges the pages that have been free for a second, even when the server is idle. Until
// then they are reused without page faults. Blocks from 32 MiB on share one arena among all
// threads.
[[gnu::visibility("default")]] const char* malloc_conf =
    "background_thread:true,dirty_decay_ms:1000,muzzy_decay_ms:0,oversize_threshold:33554432";

// conda-forge's jemalloc does not replace this function, so Asio would get blocks from glibc and
// give them to jemalloc's free.
extern "C" [[gnu::visibility("default")]] void* aligned_alloc(size_t alignment,
                                                              size_t size) noexcept {
  void* memory = nullptr;
  const int error = posix_memalign(&memory, std::max(alignment, sizeof(void*)), size);
  if (error != 0) errno = error;
  return memory;
}

namespace onnxd {
namespace {

// The freed memory that is still resident; nullopt if jemalloc was built without statistics.
std::optional<int64_t> DirtyBytes() {
  // Writing the epoch refreshes the statistics, which takes about 0.2 ms.
  uint64_t epoch = 0;
  size_t pages = 0;
  size_t size = sizeof(pages);
  const std::string name = absl::StrCat("stats.arenas.", MALLCTL_ARENAS_ALL, ".pdirty");
  if (mallctl("epoch", nullptr, nullptr, &epoch, sizeof(epoch)) != 0 ||
      mallctl(name.c_str(), &pages, &size, nullptr, 0) != 0) {
    return std::nullopt;
  }
  return static_cast<int64_t>(pages) * sysconf(_SC_PAGESIZE);
}

// Freeing only moves bytes from reserved to dirty, so their sum grows by no more than is reserved.
// Returns how much that may be before the sum could pass the budget, or 1/64 of the budget if that
// is more, which bounds the cost of a full one.
int64_t PurgeIfOverBudget() {
  const int64_t unreserved = MemoryBudget() - MemoryInUse();
  int64_t dirty = DirtyBytes().value_or(INT64_MAX);
  if (dirty > unreserved) {
    PurgeFreedMemory();
    dirty = 0;
  }
  return std::max(unreserved - dirty, MemoryBudget() / 64);
}

}  // namespace

void PurgeFreedMemory() {
  mallctl(absl::StrCat("arena.", MALLCTL_ARENAS_ALL, ".purge").c_str(), nullptr, nullptr, nullptr,
          0);
}

void CountFreedMemoryAgainstBudget() { WatchReservations(PurgeIfOverBudget); }

int64_t ResidentMemory() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

void PurgeIfNearBudget() {
  if (ResidentMemory() >= MemoryBudget() / 3 * 2) PurgeFreedMemory();
}

}  // namespace onnxd

#else

int64_t onnxd::ResidentMemory() { return 0; }
void onnxd::PurgeFreedMemory() {}
void onnxd::CountFreedMemoryAgainstBudget() {}
void onnxd::PurgeIfNearBudget() {}

#endif
