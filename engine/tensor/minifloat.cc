#include "engine/tensor/minifloat.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace onnxd {
namespace {

constexpr int kPowerBias = 127;
constexpr uint8_t kPowerNan = 0xff;

struct Format {
  int mantissa_bits;
  int bias;
  uint8_t sign;
  uint8_t largest;   // The pattern of the largest finite value.
  uint8_t overflow;  // What a larger one becomes without saturation.
  uint8_t nan;

  // In the "unsigned zero" types, the pattern of -0 is the only NaN.
  bool has_negative_zero() const { return nan != 0x80; }
};

Format FormatOf(DType type) {
  switch (type) {
    case DType::kFloat8E4M3FN:
      return {3, 7, 0x80, 0x7e, 0x7f, 0x7f};
    case DType::kFloat8E4M3FNUZ:
      return {3, 8, 0x80, 0x7f, 0x80, 0x80};
    case DType::kFloat8E5M2:
      return {2, 15, 0x80, 0x7b, 0x7c, 0x7e};
    case DType::kFloat8E5M2FNUZ:
      return {2, 16, 0x80, 0x7f, 0x80, 0x80};
    case DType::kFloat6E2M3:
      return {3, 1, 0x20, 0x1f, 0x1f, 0x20};
    case DType::kFloat6E3M2:
      return {2, 3, 0x20, 0x1f, 0x1f, 0x20};
    default:
      return {1, 1, 0x08, 0x07, 0x07, 0x08};
  }
}

float Decode(DType type, int bits) {
  using Limits = std::numeric_limits<float>;
  if (type == DType::kFloat8E8M0) {
    return bits == kPowerNan ? Limits::quiet_NaN() : std::ldexp(1.0f, bits - kPowerBias);
  }
  const Format format = FormatOf(type);
  if (bits == format.sign && !format.has_negative_zero()) return Limits::quiet_NaN();
  const int magnitude = bits & (format.sign - 1);
  const int exponent = std::max(magnitude >> format.mantissa_bits, 1);
  const int steps = magnitude - ((exponent - 1) << format.mantissa_bits);
  float value =
      std::ldexp(static_cast<float>(steps), exponent - format.bias - format.mantissa_bits);
  if (magnitude > format.largest) {
    const bool infinite = magnitude == format.overflow && format.overflow != format.nan;
    value = infinite ? Limits::infinity() : Limits::quiet_NaN();
  }
  return (bits & format.sign) != 0 ? -value : value;
}

uint8_t ToPowerOfTwo(double value, bool saturate, PowerRounding rounding) {
  if (std::isnan(value)) return kPowerNan;
  // The type has no sign, and ONNX leaves the result for negative numbers unspecified.
  const double magnitude = std::abs(value);
  if (magnitude < 0x1p-127) return saturate ? 0 : kPowerNan;
  if (magnitude > 0x1p127) return saturate ? kPowerNan - 1 : kPowerNan;
  const int exponent = std::ilogb(magnitude);
  const double mantissa = std::ldexp(magnitude, -exponent);
  const bool up = rounding == PowerRounding::kUp
                      ? mantissa > 1
                      : rounding == PowerRounding::kNearest && mantissa >= 1.5;
  return static_cast<uint8_t>(exponent + kPowerBias + (up ? 1 : 0));
}

}  // namespace

const float* MinifloatValues(DType type) {
  constexpr int kFirst = static_cast<int>(DType::kFloat8E4M3FN);
  constexpr int kLast = static_cast<int>(DType::kFloat6E3M2);
  static const auto tables = [] {
    std::array<std::array<float, 256>, kLast - kFirst + 1> all{};
    for (int number = kFirst; number <= kLast; ++number) {
      for (int bits = 0; bits < 256; ++bits) {
        all[number - kFirst][bits] = Decode(static_cast<DType>(number), bits);
      }
    }
    return all;
  }();
  return tables[static_cast<int>(type) - kFirst].data();
}

uint8_t ToMinifloat(DType type, double value, bool saturate, PowerRounding rounding) {
  if (type == DType::kFloat8E8M0) return ToPowerOfTwo(value, saturate, rounding);
  const Format format = FormatOf(type);
  const uint8_t sign = std::signbit(value) ? format.sign : 0;
  if (std::isnan(value)) return format.nan | sign;
  // The bound is beyond every format's range, and keeps infinity out of the arithmetic.
  const double magnitude = std::min(std::abs(value), 0x1p20);
  const int lowest = 1 - format.bias;
  const int exponent = magnitude == 0 ? lowest : std::max(std::ilogb(magnitude), lowest);
  // A mantissa that rounds up to the next power of two carries into the exponent by itself.
  const double steps = std::nearbyint(std::ldexp(magnitude, format.mantissa_bits - exponent));
  const int bits = ((exponent - lowest) << format.mantissa_bits) + static_cast<int>(steps);
  if (bits > format.largest) return (saturate ? format.largest : format.overflow) | sign;
  return bits == 0 && !format.has_negative_zero() ? 0 : static_cast<uint8_t>(bits | sign);
}

}  // namespace onnxd
