#pragma once

#include <algorithm>
#include <cstdint>

#include "engine/kernels/image/window.h"

namespace onnxd::simd {

// A contiguous range of an axis's outputs, viewed as a whole axis whose input starts at `top`.
struct Band {
  Band(const WindowAxis& whole, int64_t first, int64_t count)
      : top(std::clamp<int64_t>(whole.start(first), 0, whole.input)),
        bottom(std::clamp(whole.start(first + count - 1) + whole.span(), top, whole.input)),
        axis{bottom - top, count,          whole.kernel,
             whole.stride, whole.dilation, std::max<int64_t>(top - whole.start(first), 0)} {}

  int64_t top;
  int64_t bottom;
  WindowAxis axis;
};

}  // namespace onnxd::simd
