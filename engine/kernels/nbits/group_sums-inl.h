// The exact integer sums of one Int8Group of each row of a tile, times a panel's codes, by each
// Int8Method. For int8_tiles.cc alone. Include it after hwy/foreach_target.h.
#include <algorithm>

#include "engine/kernels/nbits/tiles.h"

#if defined(ONNXD_KERNELS_NBITS_GROUP_SUMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_NBITS_GROUP_SUMS_INL_H_
#undef ONNXD_KERNELS_NBITS_GROUP_SUMS_INL_H_
#else
#define ONNXD_KERNELS_NBITS_GROUP_SUMS_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/int8/dot-inl.h"
#include "engine/kernels/nbits/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::nbits {

using int8::Bytes;
using int8::Ints;
using int8::kBytes;
using int8::kInts;
using int8::kShorts;
using enum Int8Method;

inline constexpr hn::ScalableTag<int8_t> kSigned;

// Whether the codes are multiplied as signed bytes, less 128. x86's instructions take unsigned
// ones, but its sums of pairs would saturate at 8 bits.
constexpr bool SignsCodes(Int8Method method, int bits) {
  return bits == 8 && (method == kPairs || !int8::kDotsTakeUnsigned);
}

// For kMatrices: exchanges values between the groups of two rows, so that every 16 bytes hold eight
// values of the first row and then the same eight of the second.
inline void PairRows(Int8Group* two) {
  for (int at = 0; at < Int8Group::kMaxSize; at += 16) {
    std::swap_ranges(two[1].values + at, two[1].values + at + 8, two[0].values + at + 8);
  }
}

// The integer sums of one group. At 4 bits, kPairs keeps two 16-bit sums in each lane: each gets 16
// products of at most 15 * 127, so none overflows.
template <Int8Method kMethod, int kBits>
struct Sums {
  static constexpr bool kIsNarrow = kMethod == kPairs && kBits == 4;

  static HWY_INLINE Ints Start(const Int8Group& group) {
    return kIsNarrow ? hn::Zero(kInts) : hn::Set(kInts, group.start);
  }

  // Adds four products to each lane.
  static HWY_INLINE void Add(Bytes codes, const int8_t* four_values, Ints& sums) {
    const auto values =
        hn::BitCast(kSigned, int8::Broadcast4Bytes(reinterpret_cast<const uint8_t*>(four_values)));
    if constexpr (kMethod != kPairs) {
      int8::DotAccumulate(codes, values, sums);
      return;
    } else if constexpr (kIsNarrow) {
      const auto pairs = hn::SatWidenMulPairwiseAdd(kShorts, codes, values);
      sums = hn::BitCast(kInts, hn::Add(hn::BitCast(kShorts, sums), pairs));
    } else {
      // With each code's sign moved to its value, a pair is at most 2 * 128 * 127.
      const auto signs = hn::BitCast(kSigned, codes);
      const auto pairs =
          hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kBytes, hn::Abs(signs)),
                                     hn::IfNegativeThenNegOrUndefIfZero(signs, values));
      sums = hn::Add(sums, int8::AddPairs(pairs));
    }
    ONNXD_KEEP_IN_REGISTER(sums);
  }

  static HWY_INLINE V Finish(Ints sums, const Int8Group& group) {
    if constexpr (kIsNarrow) {
      sums = hn::Add(int8::AddPairs(hn::BitCast(kShorts, sums)), hn::Set(kInts, group.start));
    }
    return hn::ConvertTo(D(), sums);
  }
};

// The codes in `bytes`, as the method multiplies them. At 4 bits, `half` picks the low or high
// ones.
template <Int8Method kMethod, int kBits>
HWY_INLINE Bytes Codes(Bytes bytes, int half) {
  if (kBits == 8) return SignsCodes(kMethod, kBits) ? hn::Xor(bytes, hn::Set(kBytes, 0x80)) : bytes;
  return half == 0 ? hn::And(bytes, hn::Set(kBytes, 15)) : hn::ShiftRight<4>(bytes);
}

// Four codes for each lane, out of the eight steps along K that start at `words`.
template <Int8Method kMethod, int kBits>
HWY_INLINE Bytes LoadCodes(const std::byte* words, int half) {
  const auto* from =
      reinterpret_cast<const uint8_t*>(words) + (kBits == 8 ? half * kWordRowBytes : 0);
  return Codes<kMethod, kBits>(hn::LoadU(kBytes, from), half);
}

#if HWY_TARGET_IS_NEON
// Arm multiplies by any quad of a register, so each row's values are loaded 16 at a time.
template <int kBits, int kSize, int kRows>
HWY_INLINE void SumWithDots(const std::byte* words, const Int8Group* a, Ints (*sums)[2]) {
  constexpr int kQuads = kBits == 4 ? kSize / 8 : 4;
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] =
      hn::Set(kInts, a[r].start);
  ONNXD_UNROLLED for (int part = 0; part < kSize / 4 / kQuads; ++part) {
    // Otherwise GCC loads both parts at once, and runs out of registers.
    asm volatile("" : "+r"(words), "+r"(a));
    int8::Weights values[kRows];
    ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) values[r] =
        hn::LoadU(kSigned, a[r].values + 16 * part);
    ONNXD_UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
      asm volatile("" : "+r"(words));
      ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
        const std::byte* from = words + (kBits == 4 ? quad : 4 * part + quad) * kWordRowBytes;
        const Bytes codes = LoadCodes<kDots, kBits>(from + v * kVectorBytes, kBits == 4 ? part : 0);
        ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
          int8::DotAccumulateQuad(hn::BitCast(kSigned, codes), values[r], quad, sums[r][v]);
        }
      }
    }
  }
}

// The rows went through PairRows. Each accumulator is two rows by two columns.
template <int kBits, int kSize, int kPairs>
HWY_INLINE void SumWithMatrices(const std::byte* words, const Int8Group* a, Ints (*sums)[2]) {
  Ints matrices[kPairs][4];
  ONNXD_UNROLLED for (int p = 0; p < kPairs; ++p) {
    const hn::Half<decltype(kInts)> half;
    const Ints start =
        hn::Combine(kInts, hn::Set(half, a[2 * p + 1].start), hn::Set(half, a[2 * p].start));
    ONNXD_UNROLLED for (Ints& matrix : matrices[p]) matrix = start;
  }
  // Two rows of words hold 16 codes of 4 bits for each column, or 8 codes of 8 bits.
  ONNXD_UNROLLED for (int step = 0; step < kSize * kBits / 64; ++step, words += 2 * kWordRowBytes) {
    asm volatile("" : "+r"(words), "+r"(a));
    Bytes columns[4];
    ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
      const auto* from = reinterpret_cast<const int8_t*>(words + v / 2 * kVectorBytes);
      columns[v] =
          hn::BitCast(kBytes, int8::TwoColumns(hn::LoadU(kSigned, from),
                                               hn::LoadU(kSigned, from + kWordRowBytes), v % 2));
    }
    ONNXD_UNROLLED for (int half = 0; half < 8 / kBits; ++half) {
      const int position = 8 * step + 16 * half;
      ONNXD_UNROLLED for (int v = 0; v < 4; ++v) {
        const auto codes = hn::BitCast(kSigned, Codes<kMatrices, kBits>(columns[v], half));
        ONNXD_UNROLLED for (int p = 0; p < kPairs; ++p) {
          const int8_t* values = a[2 * p + position / 8 % 2].values + position / 16 * 16;
          int8::MatrixAccumulate(hn::LoadU(kSigned, values), codes, matrices[p][v]);
        }
      }
    }
  }
  ONNXD_UNROLLED for (int r = 0; r < 2 * kPairs; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < 2; ++v) {
      sums[r][v] = int8::RowOfMatrices(matrices[r / 2][2 * v], matrices[r / 2][2 * v + 1], r % 2);
    }
  }
}
#endif

// `words` is at the group's first codes. Sums::Finish makes floats of the results.
template <Int8Method kMethod, int kBits, int kSize, int kRows>
HWY_INLINE void SumGroup(const std::byte* words, const Int8Group* a, Ints (&sums)[kRows][2]) {
#if HWY_TARGET_IS_NEON
  if constexpr (kMethod != kPairs) {
    constexpr int kPaired = kMethod == kMatrices ? kRows / 2 * 2 : 0;
    PrefetchAhead<kWordRowBytes * kSize * kBits / 32>(words);
    if constexpr (kPaired > 0) SumWithMatrices<kBits, kSize, kPaired / 2>(words, a, sums);
    if constexpr (kPaired < kRows) {
      SumWithDots<kBits, kSize, kRows - kPaired>(words, a + kPaired, sums + kPaired);
    }
    return;
  }
#endif
  using Method = Sums<kMethod, kBits>;
  constexpr int64_t kOctetBytes = kWordRowBytes * kBits / 4;
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Method::Start(a[r]);
  ONNXD_UNROLLED for (int octet = 0; octet < kSize / 8; ++octet, words += kOctetBytes) {
    PrefetchAhead<kOctetBytes>(words);
    ONNXD_UNROLLED for (int half = 0; half < 2; ++half) {
      const Bytes left = LoadCodes<kMethod, kBits>(words, half);
      const Bytes right = LoadCodes<kMethod, kBits>(words + kVectorBytes, half);
      const int64_t position = octet * kBits + half * (kBits == 4 ? 16 : 4);
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        Method::Add(left, a[r].values + position, sums[r][0]);
        Method::Add(right, a[r].values + position, sums[r][1]);
      }
    }
  }
}

}  // namespace onnxd::simd::HWY_NAMESPACE::nbits
HWY_AFTER_NAMESPACE();

#endif
