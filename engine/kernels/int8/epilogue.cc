// Turns a strip of the int8 GEMM's sums into C.
#include "engine/kernels/int8/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/epilogue.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/common/registers.h"
#include "engine/kernels/int8/requantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

// The ColumnTerms of one vector of columns.
struct VectorTerms {
  HWY_INLINE Ints Sum(Ints raw) const { return hn::Add(raw, offsets); }
  HWY_INLINE Floats Scaled(Ints raw) const {
    return hn::MulAdd(hn::ConvertTo(kFloats, Sum(raw)), scales, biases);
  }

  Ints offsets;
  Floats scales;
  Floats biases;
};

// The sums of a block's rows for one strip, before the epilogue writes them to C.
struct Strip {
  Strip(const Int8Block& block, const int32_t* strip_sums, int64_t column, int64_t count)
      : sums(strip_sums),
        offsets(block.terms.offsets + column),
        scales(block.terms.scales + column),
        biases(block.terms.biases + column),
        rows(block.rows),
        columns(count),
        stride(block.args.c_stride),
        first(block.first_row * stride + column),
        rounds_in_range(block.terms.rounds_in_range) {}

  HWY_INLINE Ints Raw(int64_t r, int64_t n) const { return hn::Load(kInts, sums + r * kStrip + n); }
  HWY_INLINE VectorTerms TermsAt(int64_t n) const {
    return {hn::Load(kInts, offsets + n), hn::Load(kFloats, scales + n),
            hn::Load(kFloats, biases + n)};
  }

  const int32_t* sums;
  const int32_t* offsets;
  const float* scales;
  const float* biases;
  int64_t rows;
  int64_t columns;
  // C's row stride, in elements.
  int64_t stride;
  int64_t first;
  bool rounds_in_range;
};

template <class D>
HWY_INLINE void StoreUpTo(hn::Vec<D> v, D d, hn::TFromD<D>* to, int64_t remaining) {
  if (HWY_LIKELY(remaining >= static_cast<int64_t>(hn::MaxLanes(d)))) {
    hn::StoreU(v, d, to);
  } else {
    hn::StoreN(v, d, to, remaining);
  }
}

void StoreInts(const Strip strip, int32_t* c) {
  for (int64_t r = 0; r < strip.rows; ++r) {
    for (int64_t n = 0; n < strip.columns; n += kLanes) {
      StoreUpTo(strip.TermsAt(n).Sum(strip.Raw(r, n)), kInts,
                c + strip.first + r * strip.stride + n, strip.columns - n);
    }
  }
}

void StoreFloats(const Strip strip, const Int8Epilogue& epilogue, float* c) {
  const auto* addend = static_cast<const float*>(epilogue.addend);
  for (int64_t r = 0; r < strip.rows; ++r) {
    const int64_t start = strip.first + r * strip.stride;
    for (int64_t n = 0; n < strip.columns; n += kLanes) {
      const int64_t remaining = strip.columns - n;
      Floats y = strip.TermsAt(n).Scaled(strip.Raw(r, n));
      if (addend != nullptr) {
        y = hn::Add(y, remaining >= kLanes ? hn::LoadU(kFloats, addend + start + n)
                                           : hn::LoadN(kFloats, addend + start + n, remaining));
      }
      StoreUpTo(y, kFloats, c + start + n, remaining);
    }
  }
  if (epilogue.activation.is_none()) return;
  ActivateRows(epilogue.activation, c + strip.first, strip.rows, strip.columns, strip.stride);
}

// Stores up to a vector of 8-bit results in each row, from column `n` of the strip on. They come
// from kParts vectors of sums.
template <bool kAdds, int kParts>
void StoreInt8Columns(const Strip strip, int64_t n, const Int8Epilogue epilogue, uint8_t* c) {
  const Int8Quantization& output = epilogue.output;
  const Int8Quantization& other = epilogue.addend_quantization;
  const Bounds bounds(output, epilogue.activation);
  const ByteRounder rounder(epilogue);
  const Bounds product_bounds(epilogue.product, {});
  const Floats product_ratio = hn::Set(kFloats, epilogue.product.scale / output.scale);
  const Floats addend_ratio = hn::Set(kFloats, other.scale / output.scale);
  const int64_t remaining = strip.columns - n;
  // The braces avoid an implicit constructor, which GCC would not compile for this SIMD target.
  VectorTerms terms[kParts] = {};
  ONNXD_UNROLLED for (int i = 0; i < kParts; ++i) terms[i] = strip.TermsAt(n + i * kLanes);
  HWY_ALIGN uint8_t short_addend[kVectorBytes] = {};
  for (int64_t r = 0; r < strip.rows; ++r) {
    const int64_t start = strip.first + r * strip.stride + n;
    const uint8_t* addend = kAdds ? static_cast<const uint8_t*>(epilogue.addend) + start : nullptr;
    if (kAdds && remaining < kParts * kLanes) {
      hn::Store(hn::LoadN(kBytes, addend, remaining), kBytes, short_addend);
      addend = short_addend;
    }
    const auto part = [&](int i) HWY_ATTR {
      if (i >= kParts) return hn::Zero(kFloats);
      Floats y = terms[i].Scaled(strip.Raw(r, n + i * kLanes));
      if constexpr (kAdds) {
        const Floats steps =
            BytesToFloats(kFloats, addend + i * kLanes, other.unsigned_zero(), other.flip());
        y = hn::MulAdd(hn::Round(product_bounds.Clamp(y)), product_ratio,
                       hn::Mul(steps, addend_ratio));
      }
      return y;
    };
    Floats y[4] = {part(0), part(1), part(2), part(3)};
    if (HWY_UNLIKELY(!strip.rounds_in_range)) {
      ONNXD_UNROLLED for (Floats& each : y) each = bounds.Clamp(each);
    }
    StoreUpTo(rounder.InOrder(y[0], y[1], y[2], y[3]), kBytes, c + start, remaining);
  }
}

template <bool kAdds>
void StoreBytes(const Strip& strip, const Int8Epilogue& epilogue, uint8_t* c) {
  // Only whole panels of the strip's sums may be read.
  for (int64_t n = 0; n < strip.columns; n += kVectorBytes) {
    (strip.columns - n <= kPanelWidth ? StoreInt8Columns<kAdds, 2>
                                      : StoreInt8Columns<kAdds, 4>)(strip, n, epilogue, c);
  }
}

void StoreStripOnTarget(const Int8Block& block, int64_t column, int64_t count,
                        const int32_t* sums) {
  const Int8GemmArgs& args = block.args;
  const Strip strip(block, sums, column, count);
  if (args.epilogue.type == DType::kInt32) {
    StoreInts(strip, static_cast<int32_t*>(args.c));
  } else if (args.epilogue.type == DType::kFloat32) {
    StoreFloats(strip, args.epilogue, static_cast<float*>(args.c));
  } else if (args.epilogue.addend != nullptr) {
    StoreBytes<true>(strip, args.epilogue, static_cast<uint8_t*>(args.c));
  } else {
    StoreBytes<false>(strip, args.epilogue, static_cast<uint8_t*>(args.c));
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(StoreStripOnTarget);

void StoreStrip(const Int8Block& block, int64_t column, int64_t count, const int32_t* sums) {
  HWY_DYNAMIC_DISPATCH(StoreStripOnTarget)(block, column, count, sums);
}

// A strip's rows lie too far apart for the hardware prefetcher.
void PrefetchStrip(const Int8Block& block, int64_t column) {
  const Int8GemmArgs& args = block.args;
  if (ElementSize(args.epilogue.type) != 1 || args.c_stride <= kInt8StripColumns) return;
  const auto* addend = static_cast<const uint8_t*>(args.epilogue.addend);
  const auto* c = static_cast<const uint8_t*>(args.c);
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t at = (block.first_row + r) * args.c_stride + column;
    if (addend != nullptr && addend != c) hwy::Prefetch(addend + at);
    hwy::Prefetch(c + at);
  }
}

}  // namespace onnxd::simd
#endif
