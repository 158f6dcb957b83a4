#include "engine/kernels/conv/prologue.h"

#include <algorithm>

#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/conv/prologue.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// Prepares `pixels` pixels of one part, which has a vector of channels or more. An activation that
// needs a sweep is left out.
template <class D>
void PreparePixels(D d, const ConvPrologue::Part part, int64_t pixels, const float* scale,
                   const float* shift, const Activation& activation, float* out, int64_t stride) {
  const int64_t lanes = hn::Lanes(d);
  const auto low = hn::Set(d, activation.low());
  const auto high = hn::Set(d, activation.high());
  const float* in = part.data;
  for (int64_t pixel = 0; pixel < pixels; ++pixel, in += part.channels, out += stride) {
    for (int64_t next = 0; next < part.channels; next += lanes) {
      // The last step may recompute some channels.
      const int64_t c = std::min(next, part.channels - lanes);
      auto value = hn::LoadU(d, in + c);
      if (scale != nullptr) value = hn::Mul(value, hn::LoadU(d, scale + c));
      if (shift != nullptr) value = hn::Add(value, hn::LoadU(d, shift + c));
      hn::StoreU(Between(value, low, high), d, out + c);
    }
  }
}

// Prepares `count` pixels of one image, from pixel `first` of the batch on.
void PrepareInput(const ConvPrologue& prologue, const PointwiseShape& shape, int64_t first,
                  int64_t count, float* out) {
  const int64_t gate = prologue.scales_each_image ? first / shape.pixels * shape.in_channels : 0;
  int64_t c = 0;
  for (ConvPrologue::Part part : prologue.parts) {
    part.data += first * part.channels;
    const auto prepare = [&](auto d) HWY_ATTR {
      PreparePixels(d, part, count, prologue.scale ? prologue.scale + gate + c : nullptr,
                    prologue.shift ? prologue.shift + c : nullptr, prologue.activation, out + c,
                    shape.in_channels);
    };
    if (part.channels >= static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<float>()))) {
      prepare(hn::ScalableTag<float>());
    } else if (part.channels >= 4) {
      prepare(hn::Full128<float>());
    } else {
      prepare(hn::CappedTag<float, 1>());
    }
    c += part.channels;
  }
  if (prologue.activation.needs_sweep()) {
    Activate(prologue.activation, out, count * shape.in_channels, out);
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(PrepareInput);

namespace {

// The pixels of all the images, partitioned into blocks. Each block reads all the weights.
struct Blocks {
  Blocks(const PointwiseShape& shape, int workers)
      : pixels(shape.images * shape.pixels), one_per_worker(pixels >= int64_t{64} * workers) {
    const int64_t most = std::max<int64_t>((32 << 10) / shape.in_channels, 196);
    count = one_per_worker ? RoundUp(CeilDiv(pixels, most), workers) : 1;
    ScratchLayout layout;
    layout.Take<float>(MultiplySizes(CeilDiv(pixels, count), shape.in_channels));
    bytes = layout.bytes();
  }

  int64_t Start(int64_t block) const {
    return block * (pixels / count) + std::min(block, pixels % count);
  }

  int64_t pixels;
  // If false, there is one block, whose two steps are each parallelized.
  bool one_per_worker;
  int64_t count;
  int64_t bytes;
};

}  // namespace

int64_t PrologueScratchBytes(const PointwiseShape& shape, int workers) {
  const Blocks blocks(shape, workers);
  return PartsScratchBytes(workers, blocks.count, blocks.one_per_worker, blocks.bytes);
}

void RunWithPrologue(const ConvPrologue& prologue, const Filter& filter,
                     const PointwiseShape& shape, const ConvOperands& operands,
                     Parallel& parallel) {
  const Blocks blocks(shape, parallel.workers());
  const auto run_block = [&](int64_t block, std::byte* memory, Parallel& within) {
    const int64_t first = blocks.Start(block);
    const int64_t pixels = blocks.Start(block + 1) - first;
    auto* prepared = reinterpret_cast<float*>(memory);
    ForShares(within, pixels, (1 << 15) / shape.in_channels, [&](int64_t begin, int64_t end, int) {
      while (begin < end) {
        const int64_t count = std::min(end - begin, shape.pixels - (first + begin) % shape.pixels);
        HWY_DYNAMIC_DISPATCH(PrepareInput)(prologue, shape, first + begin, count,
                                           prepared + begin * shape.in_channels);
        begin += count;
      }
    });
    const int64_t at = first * shape.out_channels;
    filter.Run({pixels, {}},
               {prepared, operands.out + at, operands.bias,
                operands.residual ? operands.residual + at : nullptr, operands.activation},
               within);
  };
  RunParts(parallel, blocks.count, blocks.one_per_worker, operands.scratch, blocks.bytes,
           run_block);
}

}  // namespace onnxd::simd
#endif
