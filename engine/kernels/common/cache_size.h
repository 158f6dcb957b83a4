#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace onnxd::simd {

// One core's L2 cache size in floats, clamped to between 512 KiB and 2 MiB. Kernels size their
// blocks as fractions of it.
inline int64_t CacheFloats() {
  static const int64_t floats =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20) / sizeof(float);
  return floats;
}

}  // namespace onnxd::simd
