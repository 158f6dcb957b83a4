// Every call of the int8 GEMM works out its terms, which matters in small layers. So these plain
// loops are compiled for each SIMD target.
#include <algorithm>
#include <cmath>

#include "engine/kernels/int8/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/column_terms.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

template <typename T, typename To, typename Function>
void FillColumns(PerColumn<T> from, T otherwise, int64_t columns, To* to, Function function) {
  if (from.varies) {
    for (int64_t n = 0; n < columns; ++n) to[n] = function(from.data[n]);
  } else {
    const To value = function(from.data == nullptr ? otherwise : *from.data);
    for (int64_t n = 0; n < columns; ++n) to[n] = value;
  }
  std::fill(to + columns, to + RoundUp(columns, kInt8StripColumns), To{0});
}

// The comparisons are false for NaN.
bool RoundsInRange(const ColumnTerms& terms, int64_t columns, const Int8Epilogue& epilogue) {
  if (epilogue.addend != nullptr) {
    // Both terms of the sum are 8-bit values times a ratio of scales.
    const auto is_small = [&](float scale) {
      return std::abs(scale / epilogue.output.scale) <= 0x1p20f;
    };
    return is_small(epilogue.product.scale) && is_small(epilogue.addend_quantization.scale);
  }
  int small = 1;
  for (int64_t n = 0; n < columns; ++n) {
    small &= static_cast<int>(std::abs(terms.scales[n]) <= 0.5f) &
             static_cast<int>(std::abs(terms.biases[n]) <= 0x1p29f);
  }
  return small != 0;
}

ColumnTerms ComputeTermsOnTarget(const Int8GemmArgs& args, std::byte* memory) {
  const PackedInt8& b = *args.b;
  const Int8Epilogue& epilogue = args.epilogue;
  const int64_t columns = b.columns;
  const int64_t padded = RoundUp(columns, kInt8StripColumns);
  auto* ints = reinterpret_cast<int32_t*>(memory);
  auto* floats = reinterpret_cast<float*>(ints + 2 * padded);
  auto* padding = reinterpret_cast<uint8_t*>(floats + 2 * padded);
  ColumnTerms terms = {ints, ints + padded, floats, floats + padded, padding};
  if (b.depthwise) std::fill_n(padding, columns, args.a_quantization.zero_point);

  const uint8_t flip = b.was_signed ? 0 : 0x80;
  FillColumns<uint8_t>(args.b_zeros, 0, columns, terms.b_zeros,
                       [flip](uint8_t zero) HWY_ATTR { return static_cast<int8_t>(zero ^ flip); });
  FillColumns(epilogue.int_bias, 0, columns, terms.offsets, std::identity());
  // sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - k * zb)
  const uint32_t a_zero = args.a_quantization.unsigned_zero();
  const uint32_t k = b.k;
  const int32_t* sums = b.column_sums.data();
  int32_t any_zero = 0;
  for (int64_t n = 0; n < columns; ++n) {
    terms.offsets[n] -= a_zero * (sums[n] - k * terms.b_zeros[n]);
    any_zero |= terms.b_zeros[n];
  }
  if (any_zero == 0) terms.b_zeros = nullptr;

  const float a_scale = args.a_quantization.scale;
  const float step = epilogue.type == DType::kFloat32 ? 1
                     : epilogue.addend != nullptr     ? epilogue.product.scale
                                                      : epilogue.output.scale;
  FillColumns(epilogue.b_scales, 1.0f, columns, terms.scales,
              [=](float b_scale) HWY_ATTR { return a_scale * b_scale / step; });
  FillColumns(epilogue.bias, 0.0f, columns, terms.biases,
              [=](float bias) HWY_ATTR { return bias / step; });
  terms.rounds_in_range =
      ElementSize(epilogue.type) == 1 && RoundsInRange(terms, columns, epilogue);
  return terms;
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(ComputeTermsOnTarget);

ColumnTerms ComputeTerms(const Int8GemmArgs& args, std::byte* memory) {
  return HWY_DYNAMIC_DISPATCH(ComputeTermsOnTarget)(args, memory);
}

}  // namespace onnxd::simd
#endif
