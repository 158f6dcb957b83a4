#pragma once

#include <cstdint>
#include <map>

#include "engine/base/memory.h"
#include "engine/base/poison.h"

namespace onnxd {

// Hands out offsets in an arena that is not yet allocated. It takes the first fit from the bottom,
// which keeps reusing the memory that is warm in the cache.
class ArenaSpace {
 public:
  // Sizes and offsets are clamped to this against overflow. The budget refuses such an arena.
  static constexpr int64_t kBeyondMemory = int64_t{1} << 60;

  // The size of a block that holds `bytes`. AddressSanitizer sees an overrun only if no other
  // operand starts where the block ends.
  static constexpr int64_t BlockBytes(int64_t bytes) {
    if (bytes < 0 || bytes >= kBeyondMemory) return kBeyondMemory;
    return RoundUp(bytes, kAlignment) + (kCanPoison ? kAlignment : 0);
  }

  // `bytes` comes from BlockBytes.
  int64_t Take(int64_t bytes);
  void Give(int64_t offset, int64_t bytes);
  // Takes a block for a kernel's scratch memory, and gives it back at once.
  int64_t TakeScratch(int64_t bytes);

  int64_t peak() const { return peak_; }

 private:
  std::map<int64_t, int64_t> holes_;
  int64_t top_ = 0;
  int64_t peak_ = 0;
};

}  // namespace onnxd
