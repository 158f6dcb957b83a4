#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/tensor/shape.h"

namespace onnxd {

// Where element `index` of `shape`, counted in row-major order, lies in an array with `strides`.
inline int64_t StridedOffset(Dims shape, Dims strides, int64_t index) {
  int64_t offset = 0;
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    offset += index % shape[axis] * strides[axis];
  }
  return offset;
}

}  // namespace onnxd
