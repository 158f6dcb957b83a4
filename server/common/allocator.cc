#include "server/common/allocator.h"

#ifdef ONNXD_JEMALLOC

#include <jemalloc/jemalloc.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"

// A thread purges the pages that have been free for a second, even when the server is idle. Blocks
// from 32 MiB on are returned at once, and smaller ones are reused without page faults.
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

void PurgeFreedMemory() {
  mallctl(absl::StrCat("arena.", MALLCTL_ARENAS_ALL, ".purge").c_str(), nullptr, nullptr, nullptr,
          0);
}

void PurgeIfNearBudget() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  if (resident_pages * sysconf(_SC_PAGESIZE) >= MemoryBudget() / 3 * 2) PurgeFreedMemory();
}

}  // namespace onnxd

#else

void onnxd::PurgeFreedMemory() {}
void onnxd::PurgeIfNearBudget() {}

#endif
