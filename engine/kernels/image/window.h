// A window that slides over an image, with every size known.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "engine/base/memory.h"

namespace onnxd::simd {

// Tap t of output o reads input o * stride + t * dilation - pad_begin. In a transposed convolution
// it is the other way round: tap t of input i adds to that output.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_begin = 0;
  int64_t pad_end = 0;

  int64_t span() const { return (kernel - 1) * dilation + 1; }
  int64_t start(int64_t o) const { return o * stride - pad_begin; }

  // The taps of output `o` that fall in [low, high).
  struct Taps {
    int64_t first;
    int64_t count;
  };
  Taps TapsWithin(int64_t o, int64_t low, int64_t high) const {
    const int64_t at = start(o);
    if (at >= low && at + span() <= high) return {0, kernel};
    const int64_t first = CeilDiv(std::max<int64_t>(low - at, 0), dilation);
    const int64_t end = std::min(kernel, CeilDiv(std::max<int64_t>(high - at, 0), dilation));
    return {first, std::max<int64_t>(end - first, 0)};
  }
  Taps TapsInside(int64_t o) const { return TapsWithin(o, 0, input); }
};

using WindowAxes = absl::InlinedVector<WindowAxis, 3>;

// The product of one field over all the axes.
inline int64_t Product(const WindowAxes& axes, int64_t WindowAxis::* field) {
  int64_t product = 1;
  for (const WindowAxis& axis : axes) product *= axis.*field;
  return product;
}

}  // namespace onnxd::simd
