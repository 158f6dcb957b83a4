// The patches of an 8-bit image, as rows of a matrix. Copying them costs a few percent of
// multiplying them, since they are small and stay in the cache.
#pragma once

#include <cstdint>

#include "engine/kernels/image/window.h"

namespace onnxd::simd {

// Channels-last images, of which a run of `channels` in each pixel is read.
struct Int8Images {
  const uint8_t* data;
  // The end of the whole array.
  const uint8_t* end;
  int64_t pixel_stride;
  int64_t channels;
  // What the padding holds.
  uint8_t zero;
};

// Writes the patches of `count` output pixels from `first` on, each [taps, channels] and `stride`
// bytes after the last. It may write up to kGatherSlack bytes past the end of each.
void GatherPatches(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
                   uint8_t* to, int64_t stride);

// Copies nothing, but writes where tap t of output pixel `first + i` lies to `to[t * stride + i]`.
// It leaves alone the places of taps that fall on padding.
void LocatePatches(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
                   const uint8_t** to, int64_t stride);

}  // namespace onnxd::simd
