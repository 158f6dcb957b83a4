#include "engine/kernels/int8/im2col.h"

#include <cstring>

#include "engine/kernels/int8/gemm.h"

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

// Copies `count` contiguous ranges in fixed-size steps, since a memcpy call for each short range
// would cost too much.
void CopyRuns(const uint8_t* from, int64_t from_stride, int64_t bytes, int64_t count, uint8_t* to,
              int64_t to_stride) {
  for (int64_t i = 0; i < count; ++i, from += from_stride, to += to_stride) {
    for (int64_t done = 0; done < bytes; done += kGatherSlack) {
      std::memcpy(to + done, from + done, kGatherSlack);
      asm("");  // Keeps the loop from becoming a memcpy call.
    }
  }
}

// Gathers the taps along the last axis for `count` neighbouring output pixels of one line.
void GatherAlongLine(const Int8Images images, const WindowAxis axis, const uint8_t* line,
                     int64_t first, int64_t count, uint8_t* to, int64_t stride) {
  const int64_t channels = images.channels;
  // A stride beyond the image is never taken within it, and could overflow.
  const int64_t tap_stride = std::min(axis.dilation, axis.input + 1) * images.pixel_stride;
  const int64_t step = std::min(axis.stride, axis.input + 1) * images.pixel_stride;
  const bool dense = tap_stride == channels;
  for (int64_t x = first, end = first + count; x < end;) {
    const auto taps = line == nullptr ? WindowAxis::Taps{0, 0} : axis.TapsInside(x);
    const int64_t at = axis.start(x) + taps.first * axis.dilation;
    const uint8_t* from = taps.count == 0 ? nullptr : line + at * images.pixel_stride;
    const int64_t runs = dense ? std::min<int64_t>(taps.count, 1) : taps.count;
    const int64_t bytes = dense ? taps.count * channels : channels;
    // How many pixels from this one on touch no padding, and can safely be read in whole steps.
    int64_t inner = 0;
    if (taps.count == axis.kernel) {
      const int64_t remaining =
          images.end - from - axis.span() * images.pixel_stride - kGatherSlack;
      const int64_t inside = (axis.input - axis.span() - at) / axis.stride + 1;
      inner = remaining < 0 ? 0 : std::min({end - x, inside, remaining / step + 1});
    } else {
      std::memset(to, images.zero, axis.kernel * channels);
    }
    for (int64_t run = 0; run < runs; ++run) {
      uint8_t* place = to + (taps.first + run) * channels;
      if (inner > 0) {
        CopyRuns(from + run * tap_stride, step, bytes, inner, place, stride);
      } else {
        std::memcpy(place, from + run * tap_stride, bytes);
      }
    }
    x += std::max<int64_t>(inner, 1);
    to += std::max<int64_t>(inner, 1) * stride;
  }
}

// Splits `count` output pixels from `first` on into contiguous ranges along the last axis. Calls
// `visit` for each range and each tap of the other axes, with the input line that they read, or
// null for padding.
template <typename Visit>
void ForLines(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
              Visit visit) {
  const WindowAxis& last = axes.back();
  const int64_t line_taps = Product(axes, &WindowAxis::kernel) / last.kernel;
  for (int64_t done = 0; done < count;) {
    const int64_t x = (first + done) % last.output;
    const int64_t pixels = std::min(count - done, last.output - x);
    for (int64_t tap = 0; tap < line_taps; ++tap) {
      const int64_t line = InputLine(axes, (first + done) / last.output, tap);
      visit(line == kPadding ? nullptr : images.data + line * last.input * images.pixel_stride,
            tap * last.kernel, done, x, pixels);
    }
    done += pixels;
  }
}

}  // namespace

void GatherPatches(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
                   uint8_t* to, int64_t stride) {
  if (images.channels == 0) return;
  ForLines(images, axes, first, count,
           [&](const uint8_t* line, int64_t tap, int64_t done, int64_t x, int64_t pixels) {
             GatherAlongLine(images, axes.back(), line, x, pixels,
                             to + done * stride + tap * images.channels, stride);
           });
}

void LocatePatches(const Int8Images& images, const WindowAxes& axes, int64_t first, int64_t count,
                   const uint8_t** to, int64_t stride) {
  const WindowAxis axis = axes.back();
  const int64_t pixel_stride = images.pixel_stride;
  ForLines(images, axes, first, count,
           [&](const uint8_t* line, int64_t tap, int64_t done, int64_t x, int64_t pixels) {
             for (int64_t t = 0; t < axis.kernel && line != nullptr; ++t) {
               const uint8_t** places = to + (tap + t) * stride + done;
               for (int64_t i = 0; i < pixels; ++i) {
                 const int64_t at = axis.start(x + i) + t * axis.dilation;
                 if (at >= 0 && at < axis.input) places[i] = line + at * pixel_stride;
               }
             }
           });
}

}  // namespace onnxd::simd
