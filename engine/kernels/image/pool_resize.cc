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

#ifndef ONNXD_KERNELS_POOL_RESIZE_ONCE_
#define ONNXD_KERNELS_POOL_RESIZE_ONCE_
namespace onnxd::simd {

// A line of the input along the last axis, that an output line reads.
struct SourceLine {
  int64_t offset;
  float weight;
};

// A contiguous range of output pixels along the last axis.
struct PixelRun {
  std::span<const SourceLine> lines;
  std::span<const PixelWindow> windows;
  int64_t step;
  int64_t channels;
  const float* bias;
  // True if the output already holds the partial result of earlier lines.
  bool resume;
};

}  // namespace onnxd::simd
#endif

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
namespace {

// Computes channels [first, first + kVectors * lanes) of one pixel.
template <bool kMax, int kVectors, class D, typename T>
HWY_INLINE void CombineChannels(D d, const PixelRun& run, const PixelWindow& window, const T* in,
                                int64_t first, T* out) {
  using V = hn::Vec<D>;
  using Limits = std::numeric_limits<T>;
  const int64_t lanes = hn::Lanes(d);
  const bool has_pixels = window.count > 0 && !run.lines.empty();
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
    const T* from = in + line.offset + window.offset + first;
    if constexpr (kMax) {
      for (int64_t i = 0; i < window.count; ++i, from += run.step) {
        for (int v = 0; v < kVectors; ++v) {
          total[v] = hn::Max(hn::LoadU(d, from + v * lanes), total[v]);
        }
      }
    } else {
      // Summing each line separately keeps the rounding error of a large window small.
      V sum[kVectors];
      for (V& part : sum) part = hn::Zero(d);
      for (int64_t i = 0; i < window.count; ++i, from += run.step) {
        const V weight = hn::Set(d, window.weights ? window.weights[i] : 1.0f);
        for (int v = 0; v < kVectors; ++v) {
          sum[v] = hn::MulAdd(weight, hn::LoadU(d, from + v * lanes), sum[v]);
        }
      }
      const V scale = hn::Set(d, line.weight * window.scale);
      for (int v = 0; v < kVectors; ++v) total[v] = hn::MulAdd(scale, sum[v], total[v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) hn::StoreU(total[v], d, out + first + v * lanes);
}

template <bool kMax, typename T>
void CombineRunOf(const PixelRun& shared, const T* in, T* out) {
  const PixelRun run = shared;  // A copy that no store can alias.
  const hn::ScalableTag<T> d;
  const int64_t lanes = hn::Lanes(d);
  for (const PixelWindow window : run.windows) {
    int64_t c = 0;
    for (; c + 4 * lanes <= run.channels; c += 4 * lanes) {
      CombineChannels<kMax, 4>(d, run, window, in, c, out);
    }
    for (; c + 2 * lanes <= run.channels; c += 2 * lanes) {
      CombineChannels<kMax, 2>(d, run, window, in, c, out);
    }
    for (; c + lanes <= run.channels; c += lanes)
      CombineChannels<kMax, 1>(d, run, window, in, c, out);
    for (constexpr int64_t kFew = 16 / sizeof(T); c + kFew <= run.channels; c += kFew) {
      CombineChannels<kMax, 1>(hn::Full128<T>(), run, window, in, c, out);
    }
    for (; c < run.channels; ++c) {
      CombineChannels<kMax, 1>(hn::CappedTag<T, 1>(), run, window, in, c, out);
    }
    out += run.channels;
  }
}

void CombineOneRun(const PoolResize& args, const PixelRun& run, const void* in, void* out) {
  if (args.kind == PoolResize::Kind::kSum) {
    return CombineRunOf<false>(run, static_cast<const float*>(in), static_cast<float*>(out));
  }
  if (args.dtype == DType::kFloat32) {
    return CombineRunOf<true>(run, static_cast<const float*>(in), static_cast<float*>(out));
  }
  if (args.dtype == DType::kInt8) {
    return CombineRunOf<true>(run, static_cast<const int8_t*>(in), static_cast<int8_t*>(out));
  }
  CombineRunOf<true>(run, static_cast<const uint8_t*>(in), static_cast<uint8_t*>(out));
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(CombineOneRun);

namespace {

constexpr int kLinesAtOnce = 64;

// Computes pixels [first, first + count) of output line `line`, counted over all the images.
void ComputePartOfLine(const PoolResize& args, int64_t line, int64_t first, int64_t count,
                       const void* in, void* out) {
  const size_t outer_axes = args.axes.size() - 1;
  absl::InlinedVector<const PixelWindow*, 4> windows(outer_axes);
  int64_t sources = 1;
  for (size_t axis = outer_axes; axis-- > 0;) {
    const int64_t size = std::ssize(args.axes[axis].windows);
    windows[axis] = &args.axes[axis].windows[line % size];
    sources *= windows[axis]->count;
    line /= size;
  }

  const PoolResizeAxis& last = args.axes.back();
  PixelRun run = {{}, last.windows.subspan(first, count), last.step, args.channels, args.bias};
  int64_t source = 0;
  do {
    SourceLine lines[kLinesAtOnce];
    size_t filled = 0;
    for (; filled < kLinesAtOnce && source < sources; ++filled, ++source) {
      lines[filled] = {line * args.image_stride, 1};
      int64_t rest = source;
      for (size_t axis = outer_axes; axis-- > 0;) {
        const PixelWindow& window = *windows[axis];
        const int64_t i = axis == 0 ? rest : rest % window.count;
        if (axis > 0) rest /= window.count;
        lines[filled].offset += window.offset + i * args.axes[axis].step;
        lines[filled].weight *= window.scale * (window.weights ? window.weights[i] : 1);
      }
    }
    run.lines = {lines, filled};
    HWY_DYNAMIC_DISPATCH(CombineOneRun)(args, run, in, out);
    run.resume = true;
  } while (source < sources);
  Activate(args.activation, static_cast<float*>(out), count * args.channels,
           static_cast<float*>(out));
}

}  // namespace

void PoolResizePixels(const PoolResize& args, const void* in, void* out, Parallel& parallel) {
  int64_t pixels = args.images;
  double reads = static_cast<double>(args.channels);
  for (const PoolResizeAxis& axis : args.axes) {
    if (axis.windows.empty()) return;
    pixels *= std::ssize(axis.windows);
    reads *= std::max<int64_t>(std::ranges::max(axis.windows, {}, &PixelWindow::count).count, 1);
  }
  const int64_t width = std::ssize(args.axes.back().windows);
  const int64_t pixel_bytes = args.channels * ElementSize(args.dtype);
  const auto grain = static_cast<int64_t>((1 << 15) / (reads + 16)) + 1;
  ForShares(parallel, pixels, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t at = begin; at < end;) {
      const int64_t count = std::min(end - at, width - at % width);
      ComputePartOfLine(args, at / width, at % width, count, in,
                        static_cast<std::byte*>(out) + at * pixel_bytes);
      at += count;
    }
  });
}

}  // namespace onnxd::simd
#endif
