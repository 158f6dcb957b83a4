#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace onnxd::simd {

// How many floats fit in one core's second-level cache. Kernels cut their work to shares of it.
inline int64_t CacheFloats() {
  static const int64_t floats =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20) / sizeof(float);
  return floats;
}

}  // namespace onnxd::simd
