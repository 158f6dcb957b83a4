#include "engine/kernels/image/pool_resize.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "engine/base/memory.h"
#include "engine/kernels/common/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/image/pool_resize.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#ifndef ONNXD_KERNELS_BLEND_ONCE_
#define ONNXD_KERNELS_BLEND_ONCE_
namespace onnxd::simd {

// A line of the input along the last axis, which an output line draws on.
struct SourceLine {
  int64_t offset;
  float weight;
};

// A run of output pixels along the last axis.
struct BlendRun {
  std::span<const SourceLine> lines;
  std::span<const PixelWindow> windows;
  int64_t step;
  int64_t channels;
  const float* bias;
  // The output holds the result of earlier lines.
  bool resume;
};

}  // namespace onnxd::simd
#endif

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
namespace {

// Channels [first, first + kVectors * lanes) of one pixel.
template <bool kMax, int kVectors, class D, typename T>
HWY_INLINE void BlendChannels(D d, const BlendRun& run, const PixelWindow& reach, const T* in,
                              int64_t first, T* out) {
  using V = hn::Vec<D>;
  using Limits = std::numeric_limits<T>;
  const int64_t lanes = hn::Lanes(d);
  const bool has_pixels = reach.count > 0 && !run.lines.empty();
  V total[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    if (run.resume) {
      total[v] = hn::LoadU(d, out + first + v * lanes);
    } else if constexpr (kMax) {
      const bool infinite = Limits::has_infinity && has_pixels;
      total[v] = hn::Set(d, infinite ? -Limits::infinity() : Limits::lowest());
    } else {
      total[v] = run.bias ? hn::LoadU(d, run.bias + first + v * lanes) : hn::Zero(d);
    }
  }
  for (const SourceLine& line : run.lines) {
    const T* from = in + line.offset + reach.offset + first;
    if constexpr (kMax) {
      for (int64_t i = 0; i < reach.count; ++i, from += run.step) {
        for (int v = 0; v < kVectors; ++v) {
          total[v] = hn::Max(hn::LoadU(d, from + v * lanes), total[v]);
        }
      }
    } else {
      // Summing each line apart keeps the rounding error of a large window small.
      V sum[kVectors];
      for (V& part : sum) part = hn::Zero(d);
      for (int64_t i = 0; i < reach.count; ++i, from += run.step) {
        const V weight = hn::Set(d, reach.weights ? reach.weights[i] : 1.0f);
        for (int v = 0; v < kVectors; ++v) {
          sum[v] = hn::MulAdd(weight, hn::LoadU(d, from + v * lanes), sum[v]);
        }
      }
      const V scale = hn::Set(d, line.weight * reach.scale);
      for (int v = 0; v < kVectors; ++v) total[v] = hn::MulAdd(scale, sum[v], total[v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) hn::StoreU(total[v], d, out + first + v * lanes);
}

template <bool kMax, typename T>
void BlendRunOf(const BlendRun& shared, const T* in, T* out) {
  const BlendRun run = shared;  // A copy that no store can alias.
  const hn::ScalableTag<T> d;
  const int64_t lanes = hn::Lanes(d);
  for (const PixelWindow reach : run.windows) {
    int64_t c = 0;
    for (; c + 4 * lanes <= run.channels; c += 4 * lanes) {
      BlendChannels<kMax, 4>(d, run, reach, in, c, out);
    }
    for (; c + 2 * lanes <= run.channels; c += 2 * lanes) {
      BlendChannels<kMax, 2>(d, run, reach, in, c, out);
    }
    for (; c + lanes <= run.channels; c += lanes) BlendChannels<kMax, 1>(d, run, reach, in, c, out);
    for (constexpr int64_t kFew = 16 / sizeof(T); c + kFew <= run.channels; c += kFew) {
      BlendChannels<kMax, 1>(hn::Full128<T>(), run, reach, in, c, out);
    }
    for (; c < run.channels; ++c) {
      BlendChannels<kMax, 1>(hn::CappedTag<T, 1>(), run, reach, in, c, out);
    }
    out += run.channels;
  }
}

void BlendOneRun(const PoolResize& blend, const BlendRun& run, const void* in, void* out) {
  if (blend.kind == PoolResize::Kind::kSum) {
    return BlendRunOf<false>(run, static_cast<const float*>(in), static_cast<float*>(out));
  }
  if (blend.dtype == DType::kFloat32) {
    return BlendRunOf<true>(run, static_cast<const float*>(in), static_cast<float*>(out));
  }
  if (blend.dtype == DType::kInt8) {
    return BlendRunOf<true>(run, static_cast<const int8_t*>(in), static_cast<int8_t*>(out));
  }
  BlendRunOf<true>(run, static_cast<const uint8_t*>(in), static_cast<uint8_t*>(out));
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(BlendOneRun);

namespace {

constexpr int kLinesAtOnce = 64;

// Pixels [first, first + count) of output line `line`, counted over all the images.
void BlendPartOfLine(const PoolResize& blend, int64_t line, int64_t first, int64_t count,
                     const void* in, void* out) {
  const size_t outer_axes = blend.axes.size() - 1;
  absl::InlinedVector<const PixelWindow*, 4> windows(outer_axes);
  int64_t sources = 1;
  for (size_t axis = outer_axes; axis-- > 0;) {
    const int64_t size = std::ssize(blend.axes[axis].windows);
    windows[axis] = &blend.axes[axis].windows[line % size];
    sources *= windows[axis]->count;
    line /= size;
  }

  const PoolResizeAxis& last = blend.axes.back();
  BlendRun run = {{}, last.windows.subspan(first, count), last.step, blend.channels, blend.bias};
  int64_t source = 0;
  do {
    SourceLine lines[kLinesAtOnce];
    size_t filled = 0;
    for (; filled < kLinesAtOnce && source < sources; ++filled, ++source) {
      lines[filled] = {line * blend.image_stride, 1};
      int64_t rest = source;
      for (size_t axis = outer_axes; axis-- > 0;) {
        const PixelWindow& reach = *windows[axis];
        const int64_t i = axis == 0 ? rest : rest % reach.count;
        if (axis > 0) rest /= reach.count;
        lines[filled].offset += reach.offset + i * blend.axes[axis].step;
        lines[filled].weight *= reach.scale * (reach.weights ? reach.weights[i] : 1);
      }
    }
    run.lines = {lines, filled};
    HWY_DYNAMIC_DISPATCH(BlendOneRun)(blend, run, in, out);
    run.resume = true;
  } while (source < sources);
  Activate(blend.activation, static_cast<float*>(out), count * blend.channels,
           static_cast<float*>(out));
}

}  // namespace

void PoolResizePixels(const PoolResize& blend, const void* in, void* out, Parallel& parallel) {
  int64_t pixels = blend.images;
  double reads = static_cast<double>(blend.channels);
  for (const PoolResizeAxis& axis : blend.axes) {
    if (axis.windows.empty()) return;
    pixels *= std::ssize(axis.windows);
    reads *= std::max<int64_t>(std::ranges::max(axis.windows, {}, &PixelWindow::count).count, 1);
  }
  const int64_t width = std::ssize(blend.axes.back().windows);
  const int64_t pixel_bytes = blend.channels * ElementSize(blend.dtype);
  const auto grain = static_cast<int64_t>((1 << 15) / (reads + 16)) + 1;
  // Large windows make for far more work than the images are large.
  const int64_t pixels_between_checks = grain << 8;
  ForShares(parallel, pixels, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t at = begin, unchecked = 0; at < end;) {
      const int64_t count = std::min({end - at, width - at % width, pixels_between_checks});
      BlendPartOfLine(blend, at / width, at % width, count, in,
                      static_cast<std::byte*>(out) + at * pixel_bytes);
      at += count;
      unchecked += count;
      if (unchecked < pixels_between_checks) continue;
      if (parallel.Interrupted()) return;
      unchecked = 0;
    }
  });
}

}  // namespace onnxd::simd
#endif
