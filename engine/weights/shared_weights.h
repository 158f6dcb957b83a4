// The process-wide store that deduplicates weights. Nodes, subgraphs, models and versions whose
// weights have the same bytes read one copy, which counts once against the memory budget. The store
// holds weak references: a copy is freed with its last user. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "engine/base/memory.h"

namespace onnxd {

class Tensor;

// Smaller weights are not worth an entry in the store.
inline constexpr int64_t kMinSharedBytes = 4 << 10;

// Read-only memory, aligned to kAlignment. Copies share it.
class SharedWeights {
 public:
  SharedWeights() = default;
  SharedWeights(std::shared_ptr<const void> memory, int64_t size)
      : memory_(std::move(memory)), size_(size) {}

  template <typename T = std::byte>
  const T* data() const {
    return static_cast<const T*>(memory_.get());
  }
  int64_t size() const { return size_; }

 private:
  std::shared_ptr<const void> memory_;
  int64_t size_ = 0;
};

// Returns the live copy that has the same bytes as `packed`, or else `packed` itself. Every byte of
// `packed` must have been written, padding included. Outside a PackingScope the store is skipped,
// since weights that are packed during a run are freed when that run ends.
SharedWeights ShareWeights(const Buffer& packed);

// The same for a constant that kernels read unpacked, such as an embedding table.
Tensor ShareWeights(const Tensor& constant);

}  // namespace onnxd
