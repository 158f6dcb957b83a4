// Code that only moves elements needs one version for each width, not for each type.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "engine/tensor/dtype.h"

namespace onnxd {

// Calls function.operator()<T>() with a T whose assignment copies one element of `type`, and whose
// T() is that type's zero or empty string.
template <typename Function>
decltype(auto) VisitWidth(DType type, Function&& function) {
  if (type == DType::kString) return function.template operator()<std::string>();
  switch (ElementSize(type)) {
    case 1:
      return function.template operator()<uint8_t>();
    case 2:
      return function.template operator()<uint16_t>();
    case 4:
      return function.template operator()<uint32_t>();
    case 8:
      return function.template operator()<uint64_t>();
    default:
      return function.template operator()<std::array<uint64_t, 2>>();
  }
}

}  // namespace onnxd
