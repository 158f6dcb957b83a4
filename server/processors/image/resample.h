#pragma once

#include <cstdint>

#include "engine/codecs/image_decoder.h"
#include "server/processors/image/filter_taps.h"

namespace onnxd {

// 8-bit RGB pixels, by rows or by columns.
struct ResampledImage {
  Buffer memory;
  // In bytes.
  int64_t x_stride = 0;
  int64_t y_stride = 0;

  const uint8_t* pixel(int64_t x, int64_t y) const {
    return memory.data<uint8_t>() + x * x_stride + y * y_stride;
  }
};

// Turns `stored`, which is uint8 [H,W,3], upright, resizes it and crops it, with the same result as
// Pillow's three steps. `x` and `y` are the upright axes, and neither's range may be empty. Only
// the pixels inside the crop are computed, and the upright image is never made.
absl::StatusOr<ResampledImage> Resample(const Tensor& stored, Orientation orientation, AxisResize x,
                                        AxisResize y, ResampleFilter filter,
                                        const RunControl& control);

}  // namespace onnxd
