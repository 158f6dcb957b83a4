#include "engine/kernels/byte_patches.h"

#include <cstring>

#include "engine/kernels/int8_gemm.h"

namespace onnxd::simd {
namespace {

constexpr int64_t kPadding = -1;

// The line of the input that tap `tap` of all axes but the last reads for output line `line`.
int64_t InputLine(const WindowAxes& axes, int64_t line, int64_t tap) {
  int64_t input = 0;
  int64_t weight = 1;
  for (size_t i = axes.size() - 1; i-- > 0;) {
    const WindowAxis& axis = axes[i];
    const int64_t at = axis.start(line % axis.output) + tap % axis.kernel * axis.dilation;
    if (at < 0 || at >= axis.input) return kPadding;
    input += at * weight;
    weight *= axis.input;
    line /= axis.output;
    tap /= axis.kernel;
  }
  return input + line * weight;
}

// Copies whole steps where the source has room, since short runs are too many for a call each.
inline void CopyRun(const uint8_t* from, int64_t bytes, const uint8_t* source_end, uint8_t* to) {
  if (bytes > 8 * kGatherSlack || source_end - from < bytes + kGatherSlack) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (int64_t done = 0; done < bytes; done += kGatherSlack) {
    std::memcpy(to + done, from + done, kGatherSlack);
    asm("");  // Keeps the loop from becoming a call.
  }
}

// The taps along the last axis, for `count` neighbouring output pixels of one line.
void GatherAlongLine(const ByteImages images, const WindowAxis axis, const uint8_t* line,
                     int64_t first, int64_t count, uint8_t* to, int64_t stride) {
  const int64_t channels = images.channels;
  const int64_t tap_stride = axis.dilation * images.pixel_stride;
  for (int64_t x = first; x < first + count; ++x, to += stride) {
    const auto taps = line == nullptr ? WindowAxis::Taps{0, 0} : axis.TapsInside(x);
    const bool padded = taps.count < axis.kernel;
    if (padded) std::memset(to, images.zero, axis.kernel * channels);
    if (taps.count == 0) continue;
    const uint8_t* from = line + (axis.start(x) + taps.first * axis.dilation) * images.pixel_stride;
    const bool dense = tap_stride == channels;
    const int64_t bytes = dense ? taps.count * channels : channels;
    for (int64_t tap = 0; tap < (dense ? 1 : taps.count); ++tap) {
      uint8_t* place = to + (taps.first + tap) * channels;
      if (padded) {
        std::memcpy(place, from + tap * tap_stride, bytes);
      } else {
        CopyRun(from + tap * tap_stride, bytes, images.end, place);
      }
    }
  }
}

}  // namespace

void GatherPatches(const ByteImages& images, const WindowAxes& axes, int64_t first, int64_t count,
                   uint8_t* to, int64_t stride) {
  if (images.channels == 0) return;
  const WindowAxis& last = axes.back();
  const int64_t line_taps = Product(axes, &WindowAxis::kernel) / last.kernel;
  for (int64_t done = 0; done < count;) {
    const int64_t x = (first + done) % last.output;
    const int64_t pixels = std::min(count - done, last.output - x);
    for (int64_t tap = 0; tap < line_taps; ++tap) {
      const int64_t line = InputLine(axes, (first + done) / last.output, tap);
      const uint8_t* from =
          line == kPadding ? nullptr : images.data + line * last.input * images.pixel_stride;
      GatherAlongLine(images, last, from, x, pixels,
                      to + done * stride + tap * last.kernel * images.channels, stride);
    }
    done += pixels;
  }
}

}  // namespace onnxd::simd
