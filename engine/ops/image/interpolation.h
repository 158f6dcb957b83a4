// Samples an image at fractional coordinates, in any number of dimensions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "engine/base/status.h"

namespace onnxd {

// A weighted sum of some pixels of one channel. It starts as one pixel, and is spread over one axis
// after another, from the outermost on.
class Stencil {
 public:
  struct Tap {
    int64_t index;
    float weight;
  };
  using Taps = absl::InlinedVector<Tap, 4>;

  // Each axis multiplies the number of pixels that one point reads by up to 4.
  static absl::Status CheckAxes(int axes) {
    constexpr int kMaxAxes = 6;
    if (axes <= kMaxAxes) return absl::OkStatus();
    return Unsupported("the input may have %d spatial axes, but has %d", kMaxAxes, axes);
  }

  // Taps outside [0, size) read zeros.
  void Spread(const Taps& along, int64_t size) {
    const auto before = std::move(taps_);
    taps_.clear();
    for (const Tap& outer : before) {
      for (const Tap& tap : along) {
        if (tap.index < 0 || tap.index >= size) continue;
        taps_.push_back({outer.index * size + tap.index, outer.weight * tap.weight});
      }
    }
  }

  float Read(const float* channel) const {
    float sum = 0;
    for (const Tap& tap : taps_) sum += tap.weight * channel[tap.index];
    return sum;
  }

  // Clamps a coordinate so that it converts to int64 safely. NaN lands outside every image.
  static float Bounded(float at) {
    constexpr float kFar = 1e15f;
    return at > -kFar ? std::min(at, kFar) : -kFar;
  }

  static Taps Linear(float at) {
    at = Bounded(at);
    const float low = std::floor(at);
    const auto index = static_cast<int64_t>(low);
    return {{index, 1 - (at - low)}, {index + 1, at - low}};
  }

 private:
  absl::InlinedVector<Tap, 16> taps_ = {{0, 1}};
};

// Keys' cubic convolution kernel.
inline double CubicWeight(double distance, double a) {
  const double x = std::abs(distance);
  if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

}  // namespace onnxd
