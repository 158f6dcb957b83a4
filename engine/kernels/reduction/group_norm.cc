// Each block of pixels gets the moments of its channels while it is in cache. Those are merged in
// float64, so a mean far from zero costs no precision.
#include "engine/kernels/reduction/group_norm.h"

#include <algorithm>
#include <cmath>

#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/reduction/group_norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

// Calls `body(d, c)` for vectors that cover the channels once, each starting at channel `c`.
template <class Body>
HWY_INLINE void ForChannels(int64_t channels, const Body& body) {
  const hn::ScalableTag<float> d;
  const int64_t lanes = hn::Lanes(d);
  int64_t c = 0;
  for (; c + lanes <= channels; c += lanes) body(d, c);
  for (; c + 4 <= channels; c += 4) body(hn::Full128<float>(), c);
  for (; c < channels; ++c) body(hn::CappedTag<float, 1>(), c);
}

// The sum of `term(value)` over one vector of channels of each pixel.
template <class D, class Term>
HWY_INLINE hn::Vec<D> SumOverPixels(D d, const float* in, int64_t pixels, int64_t channels,
                                    const Term& term) {
  hn::Vec<D> sums[4] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  for (; pixels >= 4; pixels -= 4) {
    ONNXD_UNROLLED for (int i = 0; i < 4; ++i, in += channels) {
      sums[i] = hn::Add(sums[i], term(hn::LoadU(d, in)));
    }
  }
  for (; pixels > 0; --pixels, in += channels) sums[0] = hn::Add(sums[0], term(hn::LoadU(d, in)));
  return hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
}

// `squares` gets the sums of the squared distances from the means.
void MomentsOfBlock(const float* in, int64_t pixels, int64_t channels, float* means,
                    float* squares) {
  ForChannels(channels, [&](auto d, int64_t c) HWY_ATTR {
    const auto sum = SumOverPixels(d, in + c, pixels, channels, [](auto x) HWY_ATTR { return x; });
    const auto mean = hn::Div(sum, hn::Set(d, static_cast<float>(pixels)));
    const auto square = [&](auto x)
                            HWY_ATTR { return hn::Mul(hn::Sub(x, mean), hn::Sub(x, mean)); };
    hn::StoreU(mean, d, means + c);
    hn::StoreU(SumOverPixels(d, in + c, pixels, channels, square), d, squares + c);
  });
}

void RescaleBlock(const float* in, int64_t pixels, int64_t channels, const float* means,
                  const float* factors, const float* bias, const Activation& activation,
                  float* out) {
  const float low = activation.low();
  const float high = activation.high();
  for (int64_t at = 0; at < pixels * channels; at += channels) {
    ForChannels(channels, [=](auto d, int64_t c) HWY_ATTR {
      const auto centered = hn::Sub(hn::LoadU(d, in + at + c), hn::LoadU(d, means + c));
      const auto value = hn::MulAdd(centered, hn::LoadU(d, factors + c), hn::LoadU(d, bias + c));
      hn::StoreU(Between(value, hn::Set(d, low), hn::Set(d, high)), d, out + at + c);
    });
  }
  if (activation.needs_sweep()) Activate(activation, out, pixels * channels, out);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(MomentsOfBlock);
HWY_EXPORT(RescaleBlock);

namespace {

constexpr int64_t kBlockPixels = 64;

struct Scratch {
  Scratch(const GroupNormalization& norm, std::byte* memory)
      : layout(memory),
        blocks(CeilDiv(norm.pixels, kBlockPixels)),
        means(layout.Take<float>(norm.images * blocks * norm.channels)),
        squares(layout.Take<float>(norm.images * blocks * norm.channels)) {}

  ScratchLayout layout;
  // In each image.
  int64_t blocks;
  // Both [images, blocks, channels].
  float* means;
  float* squares;
};

// Merges the moments of one group. An image's first block then holds the group's mean in `means`,
// and each channel's factor in `squares`.
void MergeMoments(const GroupNormalization& norm, const Scratch& scratch, int64_t image,
                  int64_t group, const float* scale) {
  const int64_t members = norm.channels / norm.groups;
  const int64_t first = image * scratch.blocks * norm.channels + group * members;
  const auto average = [&](auto term) {
    double sum = 0;
    for (int64_t block = 0; block < scratch.blocks; ++block) {
      const double pixels = std::min(kBlockPixels, norm.pixels - block * kBlockPixels);
      for (int64_t i = 0; i < members; ++i) sum += term(first + block * norm.channels + i, pixels);
    }
    return sum / static_cast<double>(norm.pixels * members);
  };
  const double mean =
      average([&](int64_t at, double pixels) { return pixels * scratch.means[at]; });
  const double variance = average([&](int64_t at, double pixels) {
    return scratch.squares[at] + pixels * (scratch.means[at] - mean) * (scratch.means[at] - mean);
  });
  const float factor = 1 / std::sqrt(static_cast<float>(variance) + norm.epsilon);
  for (int64_t i = 0; i < members; ++i) {
    scratch.means[first + i] = static_cast<float>(mean);
    scratch.squares[first + i] = factor * scale[group * members + i];
  }
}

}  // namespace

int64_t GroupNormalization::ScratchBytes() const { return Scratch(*this, nullptr).layout.bytes(); }

void GroupNormalization::Run(const float* in, const float* scale, const float* bias, float* out,
                             std::byte* scratch, Parallel& parallel) const {
  const Scratch moments(*this, scratch);
  // Calls `body` with each block's index, its offset in the images, and its pixels.
  const auto for_blocks = [&](auto body) {
    const int64_t grain = (1 << 15) / (kBlockPixels * channels);
    ForShares(parallel, images * moments.blocks, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t block = begin; block < end; ++block) {
        const int64_t pixel = block % moments.blocks * kBlockPixels;
        body(block, (block / moments.blocks * pixels + pixel) * channels,
             std::min(kBlockPixels, pixels - pixel));
      }
    });
  };
  for_blocks([&](int64_t block, int64_t at, int64_t count) {
    HWY_DYNAMIC_DISPATCH(MomentsOfBlock)(in + at, count, channels, moments.means + block * channels,
                                         moments.squares + block * channels);
  });
  const int64_t merge_grain = (1 << 13) / (moments.blocks * channels / groups);
  ForShares(parallel, images * groups, merge_grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i)
      MergeMoments(*this, moments, i / groups, i % groups, scale);
  });
  for_blocks([&](int64_t block, int64_t at, int64_t count) {
    const int64_t first = (block - block % moments.blocks) * channels;
    HWY_DYNAMIC_DISPATCH(RescaleBlock)(in + at, count, channels, moments.means + first,
                                       moments.squares + first, bias, activation, out + at);
  });
}

}  // namespace onnxd::simd
#endif
