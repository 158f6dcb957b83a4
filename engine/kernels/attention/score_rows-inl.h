// The vector loops over one query's scores. Include it after hwy/foreach_target.h.
#include <algorithm>
#include <cstdint>

#include "engine/kernels/attention/attention.h"

#if defined(ONNXD_KERNELS_SCORE_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_SCORE_ROWS_INL_H_
#undef ONNXD_KERNELS_SCORE_ROWS_INL_H_
#else
#define ONNXD_KERNELS_SCORE_ROWS_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/reduction/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {

// The scaled scores of one query against `count` keys that are read in place.
HWY_INLINE void ScoreKeys(const AttentionArgs& args, const float* query, const float* keys,
                          int64_t count, float* HWY_RESTRICT scores) {
  const hn::ScalableTag<float> d;
  const auto operand_scale = hn::Set(d, args.operand_scale);
  for (int64_t k = 0; k < count; ++k) {
    const float* key = keys + k * args.key.row_stride;
    auto sum = hn::Zero(d);
    ForVectors(args.sizes.head_size, [&](int64_t i, auto lanes) HWY_ATTR {
      const auto scaled = hn::Mul(LoadSome(d, query + i, lanes), operand_scale);
      sum = hn::MulAdd(scaled, LoadSome(d, key + i, lanes), sum);
    });
    scores[k] = hn::ReduceSum(d, sum) * args.scale;
  }
}

// output += the sum of weights[k] * (row k), for kRows rows that start `stride` elements apart.
template <int kRows>
HWY_INLINE void AddWeightedRows(const float* weights, const float* rows, int64_t stride,
                                int64_t size, float* HWY_RESTRICT output) {
  const hn::ScalableTag<float> d;
  ForVectors(size, [&](int64_t i, auto lanes) HWY_ATTR {
    auto sum = LoadSome(d, output + i, lanes);
    for (int k = 0; k < kRows; ++k) {
      sum = hn::MulAdd(hn::Set(d, weights[k]), LoadSome(d, rows + k * stride + i, lanes), sum);
    }
    StoreSome(sum, d, output + i, lanes);
  });
}

// output = the sum of weights[k] * (row k). Takes four rows per load and store of `output`.
HWY_INLINE void SumWeightedRows(const float* weights, const float* rows, int64_t stride,
                                int64_t count, int64_t size, float* output) {
  std::fill_n(output, size, 0.0f);
  int64_t k = 0;
  for (; k + 4 <= count; k += 4)
    AddWeightedRows<4>(weights + k, rows + k * stride, stride, size, output);
  for (; k < count; ++k) AddWeightedRows<1>(weights + k, rows + k * stride, stride, size, output);
}

// Adds a bias whose elements are `step` (0 or 1) apart, and returns the largest sum. The scores
// have space for whole vectors, and the rest of the last one is set to minus infinity.
HWY_INLINE float AddBias(const float* bias, int64_t step, int64_t count, float* scores) {
  const hn::ScalableTag<float> d;
  const auto lowest = hn::Set(d, kMinusInfinity);
  const auto uniform = hn::Set(d, *bias);
  auto peak = lowest;
  ForVectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
    const auto term = step != 0 ? LoadSome(d, bias + i, lanes) : uniform;
    const auto sum = Padded(hn::Add(hn::LoadU(d, scores + i), term), lanes, lowest);
    hn::StoreU(sum, d, scores + i);
    peak = hn::Max(peak, sum);
  });
  return hn::ReduceMax(d, peak);
}

// Applies a Where mask. `condition` points to the condition of the first score. The
// scores have space for whole vectors.
HWY_INLINE void FillWhere(const ScoreMask& mask, const bool* condition, int64_t count,
                          float* scores) {
  if (mask.condition.column_stride == 0) {
    if (*condition == mask.fills_when) std::fill_n(scores, count, mask.fill);
    return;
  }
  const hn::ScalableTag<float> d;
  const hn::RebindToSigned<decltype(d)> words;
  const hn::Rebind<uint8_t, decltype(d)> bytes;
  const auto fill = hn::Set(d, mask.fill);
  const bool fills_when = mask.fills_when;
  ForVectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
    const auto flags = LoadSome(bytes, reinterpret_cast<const uint8_t*>(condition) + i, lanes);
    const auto is_false = hn::RebindMask(d, hn::Eq(hn::PromoteTo(words, flags), hn::Zero(words)));
    const auto score = hn::LoadU(d, scores + i);
    hn::StoreU(
        fills_when ? hn::IfThenElse(is_false, score, fill) : hn::IfThenElse(is_false, fill, score),
        d, scores + i);
  });
}

// Multiplies each of `count` rows by its factor. True if every result is finite.
HWY_INLINE bool ScaleToFinite(float* rows, int64_t stride, int64_t count, int64_t size,
                              const float* factors) {
  const hn::ScalableTag<float> d;
  // Zero times an infinity or a NaN is NaN, which Or keeps.
  auto zeros = hn::Zero(d);
  for (int64_t k = 0; k < count; ++k) {
    float* row = rows + k * stride;
    const auto factor = hn::Set(d, factors[k]);
    ForVectors(size, [&](int64_t i, auto lanes) HWY_ATTR {
      const auto scaled = hn::Mul(LoadSome(d, row + i, lanes), factor);
      StoreSome(scaled, d, row + i, lanes);
      zeros = hn::Or(zeros, hn::Mul(scaled, hn::Zero(d)));
    });
  }
  return hn::AllFalse(d, hn::IsNaN(zeros));
}

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
