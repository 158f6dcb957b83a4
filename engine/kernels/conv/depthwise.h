// A depthwise convolution, one line of output at a time.
#pragma once

#include <cstdint>

#include "engine/kernels/activation.h"
#include "engine/kernels/window.h"

namespace onnxd::simd {

struct DepthwiseLine {
  WindowAxis x;
  int64_t channels;
  // The lines of the input that lie under the window, padding left out.
  const float* in;
  int64_t lines;
  int64_t line_stride;
  // [lines, x.kernel, channels]
  const float* weights;
  const float* bias;
  Activation activation;
  // Output pixels [begin, end) are written, the first of them at `out`.
  int64_t begin;
  int64_t end;
  float* out;
};

void ConvolveLine(const DepthwiseLine& line);

}  // namespace onnxd::simd
