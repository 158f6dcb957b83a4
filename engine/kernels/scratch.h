#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "engine/base/memory.h"
#include "engine/base/parallel.h"
#include "engine/tensor/shape.h"

namespace onnxd::simd {

// Lays arrays out in one block of scratch memory. With no memory it only counts, so the same code
// can first size the block and then cut it up. Sizes too large to allocate saturate.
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

// Runs parts that each need `bytes` of scratch memory, until the run is interrupted. Either each
// worker takes whole parts, and `scratch` has room for all the workers, or they share one part
// after another through the Parallel that the body is given.
inline void RunParts(Parallel& parallel, int64_t parts, bool one_per_worker, std::byte* scratch,
                     int64_t bytes, absl::FunctionRef<void(int64_t, std::byte*, Parallel&)> body) {
  if (!one_per_worker) {
    for (int64_t part = 0; part < parts && !parallel.Interrupted(); ++part) {
      body(part, scratch, parallel);
    }
    return;
  }
  parallel.For(parts, [&](int64_t part, int worker) {
    Serial serial;
    if (!parallel.Interrupted()) body(part, scratch + worker * bytes, serial);
  });
}

}  // namespace onnxd::simd
