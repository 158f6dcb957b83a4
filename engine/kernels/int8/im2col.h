// The patches of an 8-bit image, as rows of a matrix. Copying them costs a few percent of
// multiplying them, since they are small and stay in the cache.
#pragma once

#include <cstdint>

#include "engine/kernels/image/window.h"

namespace onnxd::simd {

// Channels-last images, of which `channels` consecutive channels of each pixel are read.
struct Int8Images {
  const uint8_t* data;
  // The end of the whole array.
  const uint8_t* end;
  int64_t pixel_stride;
  int64_t channels;
  // The padding value.
  uint8_t zero;
};

// Writes the patches of `count` output pixels from `first` on, each [taps, channels] and `stride`
// bytes after the last. It may write up to kGatherSlack bytes past the end of each.
void GatherPatches(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
                   uint8_t* to, int64_t stride);

// Writes the address of tap t of output pixel `first + i` to `to[t * stride + i]`, without copying
// pixels. Entries for taps that fall on padding are left unchanged.
void LocatePatches(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
                   const uint8_t** to, int64_t stride);

}  // namespace onnxd::simd
