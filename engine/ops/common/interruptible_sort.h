// std::sort and std::nth_element that a deadline can stop. Long ranges are partitioned here, with a
// WorkMeter, until they are short enough for the standard algorithms.
//
// `less` must be a strict total order: no two elements are equivalent. `cost` is the number of
// operations in one comparison. They return false, with the elements in any order, if stopped.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "absl/hash/hash.h"
#include "engine/base/work_meter.h"

namespace onnxd {
namespace sort_internal {

// The standard algorithms take a few milliseconds for a range of this length.
inline int64_t ShortRange(int64_t cost) { return std::max<int64_t>((1 << 16) / cost, 4); }

// Returns where the pivot ends up, or null if stopped. The pivot is a median of three positions
// that the input cannot foresee, so no input makes the sort quadratic.
template <typename T, typename Less>
T* Partition(T* first, T* last, Less less, int64_t cost, WorkMeter& meter) {
  const auto count = static_cast<size_t>(last - first);
  for (size_t i = 0; i < 3; ++i) {
    std::swap(first[i], first[i + absl::HashOf(first, count, i) % (count - i)]);
  }
  std::sort(first, first + 3, less);
  std::swap(first[0], first[1]);
  const T pivot = *first;
  T* boundary = first + 1;
  for (T* next = boundary; next != last;) {
    T* const stop = next + std::min<int64_t>(last - next, ShortRange(cost));
    if (meter.ShouldStop((stop - next) * cost)) return nullptr;
    // Without a branch, which random keys would mispredict half the time.
    for (; next != stop; ++next) {
      const bool smaller = less(*next, pivot);
      std::swap(*next, *boundary);
      boundary += smaller ? 1 : 0;
    }
  }
  std::swap(*first, *--boundary);
  return boundary;
}

}  // namespace sort_internal

template <typename T, typename Less>
[[nodiscard]] bool InterruptibleSort(T* first, T* last, Less less, int64_t cost, WorkMeter& meter) {
  while (last - first > sort_internal::ShortRange(cost)) {
    T* const pivot = sort_internal::Partition(first, last, less, cost, meter);
    if (pivot == nullptr || !InterruptibleSort(first, pivot, less, cost, meter)) return false;
    first = pivot + 1;
  }
  std::sort(first, last, less);
  const int64_t count = last - first;
  return !meter.ShouldStop(count * std::bit_width(static_cast<uint64_t>(count)) * cost);
}

template <typename T, typename Less>
[[nodiscard]] bool InterruptibleNthElement(T* first, T* nth, T* last, Less less, int64_t cost,
                                           WorkMeter& meter) {
  while (last - first > sort_internal::ShortRange(cost)) {
    T* const pivot = sort_internal::Partition(first, last, less, cost, meter);
    if (pivot == nullptr) return false;
    if (nth <= pivot) last = pivot;
    if (nth >= pivot) first = std::min(pivot + 1, last);
  }
  if (first < last) std::nth_element(first, nth, last, less);
  return !meter.ShouldStop((last - first) * cost);
}

}  // namespace onnxd
