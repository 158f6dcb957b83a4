#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "engine/base/memory.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {

// Lays arrays out in one block of scratch memory. Given a null pointer it only counts bytes, so the
// same code can first size the block and then partition it. Sizes too large to allocate saturate.
class ScratchLayout {
 public:
  explicit ScratchLayout(std::byte* memory = nullptr) : memory_(memory) {}

  template <typename T>
  T* Take(int64_t count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + bytes_);
    const int64_t bytes = std::min(count, kMaxElements) * static_cast<int64_t>(sizeof(T));
    bytes_ += RoundUp(bytes, kAlignment);
    return array;
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  int64_t bytes_ = 0;
};

}  // namespace onnxd::simd
