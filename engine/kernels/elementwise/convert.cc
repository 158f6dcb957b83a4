#include "engine/kernels/elementwise/convert.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "engine/tensor/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/elementwise/convert.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;

template <typename Half>
int64_t UpcastToFloat(const void* from, int64_t count, void* to) {
  const Floats d;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto values = hn::LoadU(hn::Rebind<Half, Floats>(), static_cast<const Half*>(from) + i);
    hn::StoreU(hn::PromoteTo(d, values), d, static_cast<float*>(to) + i);
  }
  return i;
}

int64_t NarrowToFloat16(const float* from, int64_t count, void* to) {
  const Floats d;
  const hn::Rebind<hwy::float16_t, Floats> narrow;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    hn::StoreU(hn::DemoteTo(narrow, hn::LoadU(d, from + i)), narrow,
               static_cast<hwy::float16_t*>(to) + i);
  }
  return i;
}

// Stops at the first vector that holds NaN or does not fit int32.
template <typename T>
int64_t TruncateFloats(const float* from, int64_t count, void* target) {
  const Floats d;
  const hn::RebindToSigned<Floats> ints;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (T* to = static_cast<T*>(target); i + lanes <= count; i += lanes) {
    const auto values = hn::LoadU(d, from + i);
    if (!hn::AllTrue(d, hn::Lt(hn::Abs(values), hn::Set(d, 0x1p31f)))) break;
    const auto whole = hn::ConvertInRangeTo(ints, values);
    if constexpr (sizeof(T) == 8) {
      const hn::Repartition<T, Floats> wide;
      hn::StoreU(hn::PromoteLowerTo(wide, whole), wide, to + i);
      hn::StoreU(hn::PromoteUpperTo(wide, whole), wide, to + i + lanes / 2);
    } else if constexpr (sizeof(T) == 4) {
      hn::StoreU(whole, ints, to + i);
    } else {
      const hn::Rebind<T, Floats> narrow;
      const auto bits = hn::BitCast(hn::RebindToUnsigned<Floats>(), whole);
      hn::StoreU(hn::TruncateTo(narrow, bits), narrow, to + i);
    }
  }
  return i;
}

// For pairs of types that C++ converts as ONNX does. The compiler vectorizes the loop.
template <typename From, typename To>
int64_t ConvertPlainly(const void* from, int64_t count, void* to) {
  using Stored = std::conditional_t<std::is_same_v<To, bool>, uint8_t, To>;
  for (int64_t i = 0; i < count; ++i) {
    static_cast<Stored*>(to)[i] = static_cast<To>(static_cast<const From*>(from)[i]);
  }
  return count;
}

constexpr int Pair(DType from, DType to) {
  return static_cast<int>(from) * kDTypeCount + static_cast<int>(to);
}

// Vectorized paths for the common conversions. Returns the number of elements converted, which may
// be 0.
int64_t ConvertVectors(DType from_type, const void* from, int64_t count, DType to_type, void* to) {
  // Highway's emulation of float16 instructions does not preserve infinity and NaN.
  constexpr bool kHasFloat16 = HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64;
  using enum DType;
  const auto* floats = static_cast<const float*>(from);
  switch (Pair(from_type, to_type)) {
    case Pair(kFloat32, kFloat16):
      return kHasFloat16 ? NarrowToFloat16(floats, count, to) : 0;
    case Pair(kFloat16, kFloat32):
      return kHasFloat16 ? UpcastToFloat<hwy::float16_t>(from, count, to) : 0;
    case Pair(kBFloat16, kFloat32):
      return UpcastToFloat<hwy::bfloat16_t>(from, count, to);
    case Pair(kFloat32, kUint8):
    case Pair(kFloat32, kInt8):
      return TruncateFloats<uint8_t>(floats, count, to);
    case Pair(kFloat32, kInt32):
      return TruncateFloats<int32_t>(floats, count, to);
    case Pair(kFloat32, kInt64):
      return TruncateFloats<int64_t>(floats, count, to);
    case Pair(kBool, kFloat32):
    case Pair(kUint8, kFloat32):
      return ConvertPlainly<uint8_t, float>(from, count, to);
    case Pair(kInt8, kFloat32):
      return ConvertPlainly<int8_t, float>(from, count, to);
    case Pair(kInt32, kFloat32):
      return ConvertPlainly<int32_t, float>(from, count, to);
    case Pair(kFloat64, kFloat32):
      return ConvertPlainly<double, float>(from, count, to);
    case Pair(kFloat32, kFloat64):
      return ConvertPlainly<float, double>(from, count, to);
    case Pair(kFloat32, kBool):
      return ConvertPlainly<float, bool>(from, count, to);
    case Pair(kInt64, kBool):
      return ConvertPlainly<int64_t, bool>(from, count, to);
    case Pair(kBool, kInt64):
      return ConvertPlainly<uint8_t, int64_t>(from, count, to);
    case Pair(kInt32, kInt64):
      return ConvertPlainly<int32_t, int64_t>(from, count, to);
    case Pair(kInt64, kInt32):
      return ConvertPlainly<int64_t, int32_t>(from, count, to);
    default:
      return 0;
  }
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {
namespace {

HWY_EXPORT(ConvertVectors);

// Other pairs of types go through an intermediate type that holds the source exactly, a chunk at a
// time.
constexpr int64_t kPiece = 512;

template <typename To, typename From, typename Function>
void Map(const From* from, int64_t count, void* to, Function function) {
  for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = static_cast<To>(function(from[i]));
}

template <typename To, typename From>
To ToInteger(From value) {
  if constexpr (std::is_integral_v<From>) {
    return static_cast<To>(value);
  } else {
    using Wide = std::conditional_t<(sizeof(To) < 4), int32_t, To>;
    constexpr auto kLowest = std::numeric_limits<std::make_signed_t<Wide>>::min();
    constexpr auto kHighest = std::numeric_limits<Wide>::max();
    if (value >= static_cast<double>(kHighest)) return static_cast<To>(kHighest);
    if (value >= 0) return static_cast<To>(static_cast<Wide>(value));
    if (value > static_cast<double>(kLowest)) return static_cast<To>(static_cast<int64_t>(value));
    return std::isnan(value) ? 0 : static_cast<To>(kLowest);
  }
}

template <typename From>
void Narrow(const From* from, int64_t count, DType type, void* to, Narrowing narrowing) {
  const auto same = [](From value) { return value; };
  switch (type) {
    case DType::kFloat32:
      return Map<float>(from, count, to, same);
    case DType::kFloat64:
      return Map<double>(from, count, to, same);
    case DType::kFloat16:
      return Map<uint16_t>(from, count, to, [](From x) { return ToFloat16(x); });
    case DType::kBFloat16:
      return Map<uint16_t>(from, count, to, [](From x) { return ToBFloat16(x); });
    case DType::kBool:
      return Map<uint8_t>(from, count, to, [](From x) { return x != 0; });
    case DType::kInt64:
      return Map<int64_t>(from, count, to, ToInteger<int64_t, From>);
    case DType::kUint64:
      return Map<uint64_t>(from, count, to, ToInteger<uint64_t, From>);
    case DType::kInt32:
      return Map<int32_t>(from, count, to, ToInteger<int32_t, From>);
    case DType::kUint32:
      return Map<uint32_t>(from, count, to, ToInteger<uint32_t, From>);
    case DType::kInt16:
    case DType::kUint16:
      return Map<uint16_t>(from, count, to, ToInteger<uint16_t, From>);
    default:
      break;
  }
  if (kMinifloatTypes.contains(type)) {
    return Map<uint8_t>(from, count, to, [&](From x) {
      return ToMinifloat(type, x, narrowing.saturate, narrowing.rounding);
    });
  }
  // Integers of 8, 4 or 2 bits: keep those bits, and sign-extend to a byte.
  const int mask = (1 << StoredBits(type)) - 1;
  const int sign = IsSignedInteger(type) ? (mask + 1) / 2 : 0;
  Map<uint8_t>(from, count, to,
               [=](From x) { return ((ToInteger<uint8_t>(x) & mask) ^ sign) - sign; });
}

void UpcastFloats(DType type, const void* from, int64_t count, double* to) {
  if (type == DType::kFloat32) {
    std::copy_n(static_cast<const float*>(from), count, to);
  } else if (type == DType::kFloat16) {
    Map<double>(static_cast<const uint16_t*>(from), count, to, Float16ToFloat);
  } else if (type == DType::kBFloat16) {
    Map<double>(static_cast<const uint16_t*>(from), count, to, BFloat16ToFloat);
  } else {
    const float* values = MinifloatValues(type);
    Map<double>(static_cast<const uint8_t*>(from), count, to, [=](uint8_t x) { return values[x]; });
  }
}

void UpcastIntegers(DType type, const void* from, int64_t count, int64_t* to) {
  if (ElementSize(type) == 1) type = IsSignedInteger(type) ? DType::kInt8 : DType::kUint8;
  TypeList<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t>::Visit(
      type, [&]<typename T>() { std::copy_n(static_cast<const T*>(from), count, to); });
}

void ConvertPiece(DType from_type, const void* from, int64_t count, DType to_type, void* to,
                  Narrowing narrowing) {
  if (from_type == DType::kFloat64) {
    Narrow(static_cast<const double*>(from), count, to_type, to, narrowing);
  } else if (from_type == DType::kInt64) {
    Narrow(static_cast<const int64_t*>(from), count, to_type, to, narrowing);
  } else if (from_type == DType::kUint64) {
    Narrow(static_cast<const uint64_t*>(from), count, to_type, to, narrowing);
  } else if (IsFloat(from_type)) {
    double wide[kPiece];
    UpcastFloats(from_type, from, count, wide);
    Narrow(wide, count, to_type, to, narrowing);
  } else {
    int64_t wide[kPiece];
    UpcastIntegers(from_type, from, count, wide);
    Narrow(wide, count, to_type, to, narrowing);
  }
}

}  // namespace

void Convert(DType from_type, const void* from, int64_t count, DType to_type, void* to,
             Narrowing narrowing) {
  int64_t done = HWY_DYNAMIC_DISPATCH(ConvertVectors)(from_type, from, count, to_type, to);
  for (; done < count; done += kPiece) {
    ConvertPiece(from_type, static_cast<const std::byte*>(from) + done * ElementSize(from_type),
                 std::min(kPiece, count - done), to_type,
                 static_cast<std::byte*>(to) + done * ElementSize(to_type), narrowing);
  }
}

}  // namespace onnxd::simd
#endif
