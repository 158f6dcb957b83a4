// How a pool's threads are divided among its runs.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "engine/base/memory.h"

namespace onnxd {

// The thread count granted to a run that asks for `wanted` threads. 0 asks for an even share among
// `runs` runs, this one included. Each count needs its own plans, so only a few are used: the
// powers of two and `capacity`. An even share rounds up, or else 33 runs would leave 31 of 64
// threads idle.
constexpr int ThreadGrant(int wanted, int runs, int capacity) {
  if (wanted >= capacity) return capacity;
  if (wanted > 0) return static_cast<int>(std::bit_floor(static_cast<unsigned>(wanted)));
  const auto share = static_cast<unsigned>(CeilDiv(capacity, runs));
  return std::min(static_cast<int>(std::bit_ceil(share)), capacity);
}

// The threads that a run may use now, when the grants of all runs add up to `granted`. If that is
// more than the capacity, all shrink in proportion. This rounds up too, and the pool stops adding
// workers once every thread is busy.
constexpr int ThreadLimit(int grant, int granted, int capacity) {
  if (granted <= capacity) return grant;
  return static_cast<int>(CeilDiv(int64_t{grant} * capacity, granted));
}

}  // namespace onnxd
