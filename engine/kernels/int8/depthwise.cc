// The sums of an int8 depthwise convolution, which reads the image in place.
#include <algorithm>

#include "engine/kernels/int8/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/depthwise.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

constexpr hn::Rebind<uint8_t, decltype(kInts)> kFewBytes;

// The weights are int32, [K, columns padded to whole strips]. `load` upcasts 8-bit values to fill
// the lanes of one vector.
template <int kVectors, typename Load>
HWY_INLINE void SumChannels(const Int8Block& block, int64_t column, int32_t* sums, Load load) {
  const PackedInt8& b = *block.args.b;
  const int64_t k_count = b.k;
  const int64_t weight_stride = RoundUp(b.columns, kStrip);
  const int64_t rows = RoundUp(block.rows, kInt8TileRows);
  Ints zeros[kVectors];
  ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
    const int32_t* given = block.terms.b_zeros;
    zeros[v] = given == nullptr ? hn::Zero(kInts) : hn::Load(kInts, given + column + v * kLanes);
  }
  for (int64_t row = 0; row < rows; row += kInt8TileRows) {
    const uint8_t* const* taps = block.taps + row;
    const int32_t* weights = b.weights.data<int32_t>() + column;
    Ints totals[kInt8TileRows][kVectors];
    ONNXD_UNROLLED for (auto& of_row : totals) {
      ONNXD_UNROLLED for (Ints& total : of_row) total = hn::Zero(kInts);
    }
    for (int64_t k = 0; k < k_count; ++k, taps += rows, weights += weight_stride) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Shorts w =
            hn::BitCast(kShorts, hn::Sub(hn::Load(kInts, weights + v * kLanes), zeros[v]));
        ONNXD_UNROLLED for (int r = 0; r < kInt8TileRows; ++r) {
          // The upper half of each lane of `x` is 0, so a 16-bit product is the whole product.
          const Shorts x = hn::BitCast(kShorts, load(taps[r] + column + v * kLanes));
          totals[r][v] = hn::Add(totals[r][v], hn::WidenMulPairwiseAdd(kInts, x, w));
        }
      }
    }
    ONNXD_UNROLLED for (int r = 0; r < kInt8TileRows; ++r) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        hn::Store(totals[r][v], kInts, sums + (row + r) * kStrip + v * kLanes);
      }
    }
  }
}

void MultiplyDepthwiseOnTarget(const Int8Block& block, int64_t column, int32_t* sums) {
  const int64_t count = std::min(kPanelWidth, block.args.b->columns - column);
  const uint8_t flip = block.args.a_quantization.flip();
  const Ints flips = hn::Set(kInts, flip);
  const auto whole = [](const uint8_t* from)
                         HWY_ATTR { return hn::PromoteTo(kInts, hn::LoadU(kFewBytes, from)); };
  const auto flipped = [=](const uint8_t* from) HWY_ATTR { return hn::Xor(whole(from), flips); };
  if (count == kPanelWidth) {
    return flip == 0 ? SumChannels<2>(block, column, sums, whole)
                     : SumChannels<2>(block, column, sums, flipped);
  }
  for (int64_t r = 0; r < block.rows; ++r)
    hn::Store(hn::Zero(kInts), kInts, sums + r * kStrip + kLanes);
  const int64_t rest = count % kLanes;
  if (count >= kLanes) SumChannels<1>(block, column, sums, flipped);
  if (rest == 0) return;
  SumChannels<1>(block, column + count - rest, sums + count - rest,
                 [=](const uint8_t* from) HWY_ATTR {
                   return hn::Xor(hn::PromoteTo(kInts, hn::LoadN(kFewBytes, from, rest)), flips);
                 });
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(MultiplyDepthwiseOnTarget);

void MultiplyDepthwisePanel(const Int8Block& block, int64_t column, int32_t* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyDepthwiseOnTarget)(block, column, sums);
}

}  // namespace onnxd::simd
#endif
