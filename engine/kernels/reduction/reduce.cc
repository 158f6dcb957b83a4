#include "engine/kernels/reduction/reduce.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/reduction/reduce.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/reduction/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
using enum ReduceKind;
constexpr int64_t kLanes = hn::MaxLanes(D());
// Long sums are made of partial sums of this many terms per lane, to limit rounding error.
constexpr int64_t kTermsInPart = 256;

template <ReduceKind kKind>
HWY_INLINE V Start() {
  return hn::Set(D(), kKind == kMax ? kMinusInfinity : kKind == kMin ? -kMinusInfinity : 0);
}

// Joins two partial results.
template <ReduceKind kKind>
HWY_INLINE V Join(V a, V b) {
  if constexpr (kKind == kMin) return MinOrNan(a, b);
  if constexpr (kKind == kMax) return MaxOrNan(a, b);
  return hn::Add(a, b);
}

template <ReduceKind kKind>
HWY_INLINE V Take(V partial, V x) {
  if constexpr (kKind == kSumOfSquares) return hn::MulAdd(x, x, partial);
  return Join<kKind>(partial, kKind == kSumOfMagnitudes ? hn::Abs(x) : x);
}

// Reduces the elements of a row, after subtracting `offset` from each.
template <ReduceKind kKind>
HWY_INLINE float ReduceRow(const float* in, int64_t size, float offset = 0) {
  const D d;
  const V offsets = hn::Set(d, offset);
  const V start = Start<kKind>();
  V total = start;
  int64_t i = 0;
  while (size - i >= 4 * kLanes) {
    V parts[4] = {start, start, start, start};
    const int64_t end = std::min(size, i + 4 * kLanes * kTermsInPart);
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      for (int p = 0; p < 4; ++p) {
        parts[p] = Take<kKind>(parts[p], hn::Sub(hn::LoadU(d, in + i + p * kLanes), offsets));
      }
    }
    total = Join<kKind>(
        total, Join<kKind>(Join<kKind>(parts[0], parts[1]), Join<kKind>(parts[2], parts[3])));
  }
  ForVectors(size - i, [&](int64_t j, auto count) HWY_ATTR {
    total =
        Take<kKind>(total, Padded(hn::Sub(LoadSome(d, in + i + j, count), offsets), count, start));
  });
  if constexpr (kKind != kMin && kKind != kMax) return hn::ReduceSum(d, total);
  if (!hn::AllFalse(d, hn::IsNaN(total))) return NAN;
  return kKind == kMin ? hn::ReduceMin(d, total) : hn::ReduceMax(d, total);
}

template <ReduceKind kKind>
void Rows(const float* in, int64_t rows, int64_t size, float* out) {
  for (int64_t row = 0; row < rows; ++row) out[row] = ReduceRow<kKind>(in + row * size, size);
}

template <ReduceKind kKind>
void Columns(const float* in, int64_t size, int64_t stride, int64_t columns, float* out) {
  const D d;
  // A band of a few rows at a time, so that its cache lines are used whole.
  constexpr int64_t kBand = 32;
  std::fill_n(out, columns, hn::GetLane(Start<kKind>()));
  for (int64_t first = 0; first < size; first += kBand) {
    const int64_t end = std::min(size, first + kBand);
    ForVectors(columns, [&](int64_t i, auto count) HWY_ATTR {
      V part = Start<kKind>();
      for (int64_t row = first; row < end; ++row) {
        part = Take<kKind>(part, LoadSome(d, in + row * stride + i, count));
      }
      StoreSome(Join<kKind>(LoadSome(d, out + i, count), part), d, out + i, count);
    });
  }
}

// The tables are in the order of ReduceKind.
void ReduceRowsOnTarget(ReduceKind kind, const float* in, int64_t rows, int64_t size, float* out) {
  static constexpr decltype(&Rows<kSum>) kLoops[] = {
      Rows<kSum>, Rows<kSumOfSquares>, Rows<kSumOfMagnitudes>, Rows<kMin>, Rows<kMax>};
  kLoops[static_cast<int>(kind)](in, rows, size, out);
}

void ReduceColumnsOnTarget(ReduceKind kind, const float* in, int64_t size, int64_t stride,
                           int64_t columns, float* out) {
  static constexpr decltype(&Columns<kSum>) kLoops[] = {Columns<kSum>, Columns<kSumOfSquares>,
                                                        Columns<kSumOfMagnitudes>, Columns<kMin>,
                                                        Columns<kMax>};
  kLoops[static_cast<int>(kind)](in, size, stride, columns, out);
}

Moments<float> MomentsOnTarget(const float* in, int64_t size, bool centered) {
  const auto count = static_cast<float>(size);
  const float mean = centered ? ReduceRow<kSum>(in, size) / count : 0;
  return {mean, ReduceRow<kSumOfSquares>(in, size, mean) / count};
}

void RescaleOnTarget(const float* in, int64_t size, const Rescaling<float>& rescaling, float* out) {
  const D d;
  const V mean = hn::Set(d, rescaling.mean);
  const V factor = hn::Set(d, rescaling.factor);
  const V shift = hn::Set(d, rescaling.shift);
  const float* scale = rescaling.scale;
  const float* bias = rescaling.bias;
  ForVectors(size, [&](int64_t i, auto count) HWY_ATTR {
    V y = hn::MulAdd(hn::Sub(LoadSome(d, in + i, count), mean), factor, shift);
    if (scale != nullptr) y = hn::Mul(y, LoadSome(d, scale + i, count));
    if (bias != nullptr) y = hn::Add(y, LoadSome(d, bias + i, count));
    StoreSome(y, d, out + i, count);
  });
}

// Sums exp(x - peak) for a log-softmax. Terms of 1 are counted separately: added to the others,
// they would round away the small log-probability of a confident prediction.
struct ExponentialSum {
  HWY_INLINE void Add(V shifted) {
    const auto is_peak = hn::Eq(shifted, hn::Zero(D()));
    peaks = hn::Add(peaks, hn::IfThenElseZero(is_peak, hn::Set(D(), 1.0f)));
    others = hn::Add(others, hn::IfThenZeroElse(is_peak, FastExp(D(), shifted)));
  }

  V peaks;
  V others;
};

float LogOfSum(float peaks, float others) { return std::log1p(peaks - 1 + others); }

void LogSoftmaxRow(const float* in, int64_t size, float peak, float* out) {
  const D d;
  ExponentialSum sum = {hn::Zero(d), hn::Zero(d)};
  ForVectors(size, [&](int64_t i, auto count) HWY_ATTR {
    sum.Add(Padded(hn::Sub(LoadSome(d, in + i, count), hn::Set(d, peak)), count, Start<kMax>()));
  });
  const float log_sum = LogOfSum(hn::ReduceSum(d, sum.peaks), hn::ReduceSum(d, sum.others));
  RescaleOnTarget(in, size, {.mean = peak, .shift = -log_sum}, out);
}

void SoftmaxRowsOnTarget(const float* in, int64_t rows, int64_t size, bool logarithm, float* out) {
  for (int64_t row = 0; row < rows; ++row, in += size, out += size) {
    const float peak = RowPeak(in, size);
    if (logarithm) {
      LogSoftmaxRow(in, size, peak, out);
    } else {
      ScaleRow(out, size, 1 / SumOfExponentials(in, size, peak, out));
    }
  }
}

void SoftmaxColumnsOnTarget(const float* in, int64_t size, int64_t stride, int64_t columns,
                            bool logarithm, float* out) {
  const D d;
  ForVectors(columns, [&](int64_t first, auto count) HWY_ATTR {
    const int64_t end = first + size * stride;
    V peak = Start<kMax>();
    for (int64_t i = first; i < end; i += stride) peak = hn::Max(peak, LoadSome(d, in + i, count));
    ExponentialSum sum = {hn::Zero(d), hn::Zero(d)};
    for (int64_t i = first; i < end; i += stride) {
      V value = hn::Sub(LoadSome(d, in + i, count), peak);
      if (logarithm) {
        sum.Add(value);
      } else {
        value = FastExp(d, value);
        sum.others = hn::Add(sum.others, value);
      }
      StoreSome(value, d, out + i, count);
    }
    HWY_ALIGN float logarithms[kLanes] = {};
    if (logarithm) {
      HWY_ALIGN float peaks[kLanes];
      hn::Store(sum.peaks, d, peaks);
      hn::Store(sum.others, d, logarithms);
      std::ranges::transform(peaks, logarithms, logarithms, LogOfSum);
    }
    const V factor = logarithm ? hn::Set(d, 1.0f) : hn::Div(hn::Set(d, 1.0f), sum.others);
    const V offset = hn::Load(d, logarithms);
    for (int64_t i = first; i < end; i += stride) {
      StoreSome(hn::MulSub(LoadSome(d, out + i, count), factor, offset), d, out + i, count);
    }
  });
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ReduceRowsOnTarget);
HWY_EXPORT(ReduceColumnsOnTarget);
HWY_EXPORT(SoftmaxRowsOnTarget);
HWY_EXPORT(SoftmaxColumnsOnTarget);
HWY_EXPORT(MomentsOnTarget);
HWY_EXPORT(RescaleOnTarget);

void ReduceRows(ReduceKind kind, const float* in, int64_t rows, int64_t size, float* out) {
  HWY_DYNAMIC_DISPATCH(ReduceRowsOnTarget)(kind, in, rows, size, out);
}

void ReduceColumns(ReduceKind kind, const float* in, int64_t size, int64_t stride, int64_t columns,
                   float* out) {
  HWY_DYNAMIC_DISPATCH(ReduceColumnsOnTarget)(kind, in, size, stride, columns, out);
}

void SoftmaxRows(const float* in, int64_t rows, int64_t size, bool logarithm, float* out) {
  HWY_DYNAMIC_DISPATCH(SoftmaxRowsOnTarget)(in, rows, size, logarithm, out);
}

void SoftmaxColumns(const float* in, int64_t size, int64_t stride, int64_t columns, bool logarithm,
                    float* out) {
  HWY_DYNAMIC_DISPATCH(SoftmaxColumnsOnTarget)(in, size, stride, columns, logarithm, out);
}

Moments<float> MomentsOf(const float* in, int64_t size, bool centered) {
  return HWY_DYNAMIC_DISPATCH(MomentsOnTarget)(in, size, centered);
}

void Rescale(const float* in, int64_t size, const Rescaling<float>& rescaling, float* out) {
  HWY_DYNAMIC_DISPATCH(RescaleOnTarget)(in, size, rescaling, out);
}

}  // namespace onnxd::simd
#endif
