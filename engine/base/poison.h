// Tells AddressSanitizer of bounds that it cannot see, inside blocks that hold several allocations.
// In other builds these do nothing.
#pragma once

#include <cstdint>

#ifdef ONNXD_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace onnxd {

#ifdef ONNXD_ADDRESS_SANITIZER
inline constexpr bool kCanPoison = true;
inline void Poison(const void* data, int64_t bytes) { __asan_poison_memory_region(data, bytes); }
inline void Unpoison(const void* data, int64_t bytes) {
  __asan_unpoison_memory_region(data, bytes);
}
#else
inline constexpr bool kCanPoison = false;
inline void Poison(const void* /*data*/, int64_t /*bytes*/) {}
inline void Unpoison(const void* /*data*/, int64_t /*bytes*/) {}
#endif

}  // namespace onnxd
