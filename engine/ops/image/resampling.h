// The arithmetic of Resize, once its inputs have been read.
#pragma once

#include <cstdint>

#include "engine/graph/run_context.h"

namespace onnxd {

struct ResampleMethod {
  enum class Mode : uint8_t { kNearest, kLinear, kCubic };
  enum class Coordinates : uint8_t {
    kHalfPixel,
    kHalfPixelSymmetric,
    kPytorchHalfPixel,
    kAlignCorners,
    kAsymmetric,
    kTfHalfPixel,
    kCrop,
  };
  // Before opset 11, kLegacy rounds down when enlarging and up when shrinking.
  enum class Rounding : uint8_t { kHalfDown, kHalfUp, kFloor, kCeil, kLegacy };

  Mode mode = Mode::kNearest;
  Coordinates coordinates = Coordinates::kAsymmetric;
  Rounding rounding = Rounding::kLegacy;
  float cubic_a = 0;
  bool exclude_outside = false;
  bool antialias = false;
  float extrapolation = 0;
};

struct ResampledAxis {
  bool is_identity() const { return input == output && scale == 1 && start == 0 && end == 1; }

  int64_t input = 1;
  int64_t output = 1;
  float scale = 1;
  // The output's length before it was rounded to a whole number.
  float length = 1;
  // The region of interest, as fractions of the input.
  float start = 0;
  float end = 1;
};

using ResampledAxes = absl::InlinedVector<ResampledAxis, 5>;

int64_t ResampleScratchBytes(const ResampleMethod& method, const ResampledAxes& axes, DType dtype);

// Resamples input 0 into output 0, which must not be empty. Only kNearest takes bool and strings.
void Resample(const ResampleMethod& method, const ResampledAxes& axes, RunContext& run);

}  // namespace onnxd
