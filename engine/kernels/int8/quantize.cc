#include "engine/kernels/int8/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/quantize.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/int8/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());

void QuantizeBytes(const float* in, int64_t count, Int8Quantization quantization, uint8_t* out) {
  const Floats d;
  const hn::ScalableTag<uint8_t> bytes;
  const int32_t zero = quantization.unsigned_zero();
  const auto scale = hn::Set(d, quantization.scale);
  const auto low = hn::Set(d, -zero);
  const auto high = hn::Set(d, 255 - zero);
  const auto convert = [&](const float* from) HWY_ATTR {
    return RoundToBytes(
        [&](int part) HWY_ATTR {
          return ClampNumber(hn::Div(hn::LoadU(d, from + part * kLanes), scale), low, high);
        },
        zero, quantization.flip());
  };
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) hn::StoreU(convert(in + i), bytes, out + i);
  if (i == count) return;
  float rest[4 * kLanes] = {};
  std::copy(in + i, in + count, rest);
  hn::StoreN(convert(rest), bytes, out + i, count - i);
}

void DequantizeBytes(const uint8_t* in, int64_t count, Int8Quantization quantization, float* out) {
  const Floats d;
  const int32_t zero = quantization.unsigned_zero();
  const uint8_t flip = quantization.flip();
  const auto scale = hn::Set(d, quantization.scale);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::Mul(BytesToFloats(d, in + i, zero, flip), scale), d, out + i);
  }
  for (; i < count; ++i) out[i] = static_cast<float>((in[i] ^ flip) - zero) * quantization.scale;
}

ValueRange FindRange(const float* in, int64_t count) {
  const Floats d;
  constexpr int kChains = 4;
  hn::Vec<Floats> lows[kChains];
  hn::Vec<Floats> highs[kChains];
  for (int c = 0; c < kChains; ++c) lows[c] = highs[c] = hn::Zero(d);
  const auto extend_range = [&](int c, hn::Vec<Floats> x) HWY_ATTR {
    x = hn::IfThenZeroElse(hn::IsNaN(x), x);
    lows[c] = hn::Min(lows[c], x);
    highs[c] = hn::Max(highs[c], x);
  };
  int64_t i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    for (int c = 0; c < kChains; ++c) extend_range(c, hn::LoadU(d, in + i + c * kLanes));
  }
  for (; i < count; i += kLanes) extend_range(0, hn::LoadN(d, in + i, count - i));
  for (int c = 1; c < kChains; ++c) {
    extend_range(0, lows[c]);
    extend_range(0, highs[c]);
  }
  return {hn::ReduceMin(d, lows[0]), hn::ReduceMax(d, highs[0])};
}

// A vector's values lie within one 32-bit word, which every lane shifts by its own amount.
template <int kBits>
void DequantizePacked(const uint8_t* in, int64_t blocks, int64_t block_size, const float* scales,
                      const float* zeros, float* out) {
  constexpr int kPerWord = 32 / kBits;
  const hn::CappedTag<float, kPerWord> d;
  const hn::RebindToSigned<decltype(d)> ints;
  constexpr int kStep = hn::MaxLanes(d);
  const auto shifts = hn::Mul(hn::Iota(ints, 0), hn::Set(ints, kBits));
  const auto mask = hn::Set(ints, (1 << kBits) - 1);
  for (int64_t block = 0; block < blocks; ++block) {
    const auto scale = hn::Set(d, scales[block]);
    const auto zero = hn::Set(d, zeros[block]);
    for (int64_t i = 0; i < block_size; i += kStep, in += kStep * kBits / 8, out += kStep) {
      int32_t word = 0;
      std::memcpy(&word, in, kStep * kBits / 8);
      const auto values = hn::And(hn::Shr(hn::Set(ints, word), shifts), mask);
      hn::StoreU(hn::Mul(hn::Sub(hn::ConvertTo(d, values), zero), scale), d, out);
    }
  }
}

void DequantizeAnyBlocks(const uint8_t* in, int bits, int64_t blocks, int64_t block_size,
                         const float* scales, const float* zeros, float* out) {
  const auto dequantize = bits == 4   ? DequantizePacked<4>
                          : bits == 2 ? DequantizePacked<2>
                                      : DequantizePacked<8>;
  dequantize(in, blocks, block_size, scales, zeros, out);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(QuantizeBytes);
HWY_EXPORT(DequantizeBytes);
HWY_EXPORT(FindRange);
HWY_EXPORT(DequantizeAnyBlocks);

void Quantize(const float* in, int64_t count, Int8Quantization quantization, uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(QuantizeBytes)(in, count, quantization, out);
}

void Dequantize(const uint8_t* in, int64_t count, Int8Quantization quantization, float* out) {
  HWY_DYNAMIC_DISPATCH(DequantizeBytes)(in, count, quantization, out);
}

ValueRange RangeWithZero(const float* in, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(FindRange)(in, count);
}

Int8Quantization ValueRange::ToQuantization() const {
  const float scale = high == low ? 1 : (high - low) / 255;
  const float zero = std::fmin(std::fmax(-low / scale, 0.0f), 255.0f);
  return {scale, static_cast<int32_t>(std::nearbyint(zero))};
}

void DequantizeBlocks(const uint8_t* in, int bits, int64_t blocks, int64_t block_size,
                      const float* scales, const float* zeros, float* out) {
  HWY_DYNAMIC_DISPATCH(DequantizeAnyBlocks)(in, bits, blocks, block_size, scales, zeros, out);
}

}  // namespace onnxd::simd
#endif
