#include "engine/kernels/gemm/packing.h"

#include <algorithm>
#include <atomic>

#include "engine/kernels/gemm/bf16.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/gemm/packing.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/loops-inl.h"
#include "engine/kernels/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace gemm;

// The bitwise OR of the values' mantissas, with the top bit set if any value is not finite.
uint32_t SurveyBits(const float* values, int64_t count) {
  const hn::RebindToUnsigned<D> words;
  const auto exponent = hn::Set(words, 0x7F800000U);
  const auto one = hn::Set(words, 0x00800000U);
  auto mantissas = hn::Zero(words);
  auto carries = hn::Zero(words);
  ForVectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
    const auto bits = hn::BitCast(words, LoadSome(D(), values + i, lanes));
    mantissas = hn::Or(mantissas, bits);
    // Only an exponent of all ones carries into the top bit.
    carries = hn::Or(carries, hn::Add(hn::And(bits, exponent), one));
  });
  HWY_ALIGN uint32_t lanes[2][kLanes];
  hn::Store(mantissas, words, lanes[0]);
  hn::Store(carries, words, lanes[1]);
  uint32_t survey = 0;
  for (int64_t i = 0; i < kLanes; ++i) {
    survey |= (lanes[0][i] & 0x007FFFFFU) | (lanes[1][i] & 0x80000000U);
  }
  return survey;
}

bool FitsFloat16(const float* values, int64_t count) {
  if (!kHasFloat16) return false;
  const D d;
  const hn::RebindToUnsigned<D> words;
  const hn::Rebind<hwy::float16_t, D> halves;
  auto changes = hn::Zero(d);
  ForVectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
    const V value = LoadSome(d, values + i, lanes);
    changes = hn::Or(changes, hn::Xor(value, hn::PromoteTo(d, hn::DemoteTo(halves, value))));
  });
  return hn::AllTrue(words, hn::Eq(hn::BitCast(words, changes), hn::Zero(words)));
}

// Packs four columns that are each contiguous in memory.
HWY_INLINE void PackFourColumns(const float* from, int64_t stride, int64_t k_count, float* to) {
  int64_t k = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<float> d;
  for (; k + 4 <= k_count; k += 4) {
    const auto c0 = hn::LoadU(d, from + k), c1 = hn::LoadU(d, from + stride + k);
    const auto c2 = hn::LoadU(d, from + 2 * stride + k), c3 = hn::LoadU(d, from + 3 * stride + k);
    const auto low02 = hn::InterleaveLower(d, c0, c2), high02 = hn::InterleaveUpper(d, c0, c2);
    const auto low13 = hn::InterleaveLower(d, c1, c3), high13 = hn::InterleaveUpper(d, c1, c3);
    hn::StoreU(hn::InterleaveLower(d, low02, low13), d, to + k * kWidth);
    hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, to + (k + 1) * kWidth);
    hn::StoreU(hn::InterleaveLower(d, high02, high13), d, to + (k + 2) * kWidth);
    hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, to + (k + 3) * kWidth);
  }
#endif
  for (; k < k_count; ++k) {
    for (int n = 0; n < 4; ++n) to[k * kWidth + n] = from[n * stride + k];
  }
}

void PackFloatPanels(const MatrixB& b, float* memory) {
  const D d;
  // A slice of K at a time, so that both sides of the copy use whole cache lines.
  const int64_t slice = b.column_stride == 1 ? 16 : 256;
  for (int64_t first = 0; first < b.k; first += slice) {
    const int64_t k_count = std::min(slice, b.k - first);
    for (int64_t column = 0; column < b.columns; column += kWidth) {
      const int64_t columns = std::min(kWidth, b.columns - column);
      const float* from = b.data + first * b.k_stride + column * b.column_stride;
      float* to = memory + column * b.k + first * kWidth;
      if (b.column_stride == 1 && columns == kWidth) {
        for (int64_t k = 0; k < k_count; ++k, from += b.k_stride, to += kWidth) {
          hn::StoreU(hn::LoadU(d, from), d, to);
          hn::StoreU(hn::LoadU(d, from + kLanes), d, to + kLanes);
        }
        continue;
      }
      if (columns < kWidth) std::fill_n(to, k_count * kWidth, 0.0f);
      int64_t n = 0;
      for (; b.k_stride == 1 && n + 4 <= columns; n += 4) {
        PackFourColumns(from + n * b.column_stride, b.column_stride, k_count, to + n);
      }
      for (; n < columns; ++n) {
        for (int64_t k = 0; k < k_count; ++k) {
          to[k * kWidth + n] = from[k * b.k_stride + n * b.column_stride];
        }
      }
    }
  }
}

template <WeightType kType>
void StoreRows(const float* from, int64_t stride, int64_t rows, float* to) {
  for (; rows > 0; --rows, from += stride, to += RowFloats(kType)) {
    StorePanelRow<kType>(hn::LoadU(D(), from), hn::LoadU(D(), from + kLanes), to);
  }
}

void StoreRowsOnTarget(const float* from, int64_t stride, int64_t rows, WeightType type,
                       float* to) {
  using enum WeightType;
  if (type == kBFloat16) return StoreRows<kBFloat16>(from, stride, rows, to);
  if (type == kFloat16) return StoreRows<kFloat16>(from, stride, rows, to);
  if (type == kRoundedPairs) {
    return StoreRoundedPairs([&](int64_t row) { return from + row * stride; }, rows, to);
  }
  StoreRows<kFloat32>(from, stride, rows, to);
}

// Packs small pieces as float32 and converts each, so that no whole float32 copy is made.
void PackHalfPanels(const MatrixB& b, WeightType type, float* memory) {
  constexpr int64_t kSlice = 128;
  HWY_ALIGN float piece[kSlice * kWidth];
  for (int64_t first = 0; first < b.k; first += kSlice) {
    const int64_t k_count = std::min(kSlice, b.k - first);
    for (int64_t column = 0; column < b.columns; column += kWidth) {
      PackFloatPanels({b.data + first * b.k_stride + column * b.column_stride, k_count,
                       std::min(kWidth, b.columns - column), b.k_stride, b.column_stride},
                      piece);
      StoreRowsOnTarget(piece, kWidth, k_count, type,
                        memory + (column / kWidth * b.k + first) * RowFloats(type));
    }
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(SurveyBits);
HWY_EXPORT(FitsFloat16);
HWY_EXPORT(PackFloatPanels);
HWY_EXPORT(PackHalfPanels);
HWY_EXPORT(StoreRowsOnTarget);

WeightFormat ChooseFormat(std::span<const float> weights, int64_t matrix_size, Parallel& parallel) {
  // A smaller matrix stays in the L2 cache, so upcasting it would cost more than it saves.
  constexpr int64_t kMinHalfMatrix = 64 << 10;
  constexpr int64_t kGrain = 1 << 16;
  std::atomic<uint32_t> survey = 0;
  parallel.ForRanges(std::ssize(weights), kGrain, [&](int64_t begin, int64_t end, int) {
    survey |= HWY_DYNAMIC_DISPATCH(SurveyBits)(weights.data() + begin, end - begin);
  });
  const bool finite = survey >> 31 == 0;
  // float16 has 13 bits of mantissa fewer than float32, and bfloat16 has 16 fewer.
  if (matrix_size < kMinHalfMatrix || (survey & 0x1FFF) != 0) return {WeightType::kFloat32, finite};
  if ((survey & 0xFFFF) == 0) return {WeightType::kBFloat16, finite};
  std::atomic<bool> fits = true;
  parallel.ForRanges(std::ssize(weights), kGrain, [&](int64_t begin, int64_t end, int) {
    if (!HWY_DYNAMIC_DISPATCH(FitsFloat16)(weights.data() + begin, end - begin)) fits = false;
  });
  return {fits ? WeightType::kFloat16 : WeightType::kFloat32, finite};
}

void PackPanels(const MatrixB& b, WeightType type, float* memory) {
  if (type == WeightType::kFloat32) return HWY_DYNAMIC_DISPATCH(PackFloatPanels)(b, memory);
  HWY_DYNAMIC_DISPATCH(PackHalfPanels)(b, type, memory);
}

void StorePanelRows(const float* from, int64_t stride, int64_t rows, WeightType type, float* to) {
  HWY_DYNAMIC_DISPATCH(StoreRowsOnTarget)(from, stride, rows, type, to);
}

}  // namespace onnxd::simd
#endif
