#include "engine/runtime/arena_space.h"

#include <algorithm>
#include <iterator>

namespace onnxd {

int64_t ArenaSpace::Take(int64_t bytes) {
  // The cap keeps planning linear however fragmented a graph makes the arena.
  constexpr int kMostHolesTried = 32;
  auto hole = holes_.begin();
  for (int tried = 0; hole != holes_.end() && tried < kMostHolesTried; ++hole, ++tried) {
    const auto [offset, size] = *hole;
    if (size < bytes) continue;
    holes_.erase(hole);
    if (size > bytes) holes_.emplace(offset + bytes, size - bytes);
    return offset;
  }
  const int64_t offset = std::min(top_, kBeyondMemory);
  top_ = offset + bytes;
  peak_ = std::max(peak_, top_);
  return offset;
}

void ArenaSpace::Give(int64_t offset, int64_t bytes) {
  if (bytes == 0) return;
  auto after = holes_.lower_bound(offset);
  if (after != holes_.end() && after->first == offset + bytes) {
    bytes += after->second;
    after = holes_.erase(after);
  }
  if (after != holes_.begin()) {
    if (const auto before = std::prev(after); before->first + before->second == offset) {
      offset = before->first;
      bytes += before->second;
      holes_.erase(before);
    }
  }
  if (offset + bytes == top_) {
    top_ = offset;
  } else {
    holes_.emplace(offset, bytes);
  }
}

int64_t ArenaSpace::TakeScratch(int64_t bytes) {
  if (bytes == 0) return 0;
  const int64_t offset = Take(BlockBytes(bytes));
  Give(offset, BlockBytes(bytes));
  return offset;
}

}  // namespace onnxd
