// The element types that arithmetic runs on, and operations on them that never trap. The importer
// handles narrower types by casting.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "engine/tensor/dtype.h"

namespace onnxd {

using FloatTypes = TypeList<float, double>;
using IntegerTypes = TypeList<int32_t, int64_t, uint64_t>;
using NumberTypes = TypeList<float, double, int32_t, int64_t, uint64_t>;

// The minimum number of elements per task for cheap arithmetic: a few microseconds of work.
inline constexpr int64_t kElementGrain = 1 << 14;

// The type in which sums and products of T wrap around, where overflow in T itself would be
// undefined behaviour.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <typename T>
constexpr T WrappingAdd(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}
template <typename T>
constexpr T WrappingSub(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
}
template <typename T>
constexpr T WrappingMul(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

template <typename T>
constexpr T Magnitude(T x) {
  if constexpr (std::is_floating_point_v<T>) return std::abs(x);
  return x > 0 ? x : WrappingSub(T{0}, x);
}

template <typename T>
constexpr bool IsNan(T x) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(x);
  return false;
}

// The maximum, or NaN if either operand is NaN.
template <typename T>
constexpr T Larger(T a, T b) {
  return a > b || IsNan(a) ? a : b;
}
template <typename T>
constexpr T Smaller(T a, T b) {
  return a < b || IsNan(a) ? a : b;
}

// The ends of a type's range, which for floats are the infinities.
template <typename T>
inline constexpr T kTop = std::is_floating_point_v<T> ? std::numeric_limits<T>::infinity()
                                                      : std::numeric_limits<T>::max();
template <typename T>
inline constexpr T kBottom = std::is_floating_point_v<T> ? -std::numeric_limits<T>::infinity()
                                                         : std::numeric_limits<T>::lowest();

// For integer T, rounds towards zero, saturates, and maps NaN to 0.
template <typename T>
constexpr T FromDouble(double x) {
  if constexpr (std::is_integral_v<T>) {
    if (std::isnan(x)) return 0;
    if (x <= static_cast<double>(kBottom<T>)) return kBottom<T>;
    if (x >= static_cast<double>(kTop<T>)) return kTop<T>;
  }
  return static_cast<T>(x);
}

}  // namespace onnxd
