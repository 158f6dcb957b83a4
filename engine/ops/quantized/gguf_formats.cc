// The specification rounds after each operation, so the order of the factors matters. The products
// before an addition are exact, which makes a fused multiply-add harmless.
#include "engine/ops/quantized/gguf_formats.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "engine/ops/quantized/gguf_codebooks.h"
#include "engine/tensor/half.h"

namespace onnxd {
namespace {

constexpr std::array<int8_t, 16> kNonlinearLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                     1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of float4e2m1, with no negative zero. The scales that go with it are halved.
constexpr std::array<int8_t, 16> kDoubledFloat4 = {0, 1,  2,  3,  4,  6,  8,  12,
                                                   0, -1, -2, -3, -4, -6, -8, -12};

template <typename T>
T Load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

float LoadHalf(const uint8_t* bytes) { return Float16ToFloat(Load<uint16_t>(bytes)); }

int Bits(uint32_t word, int first, int count) {
  return static_cast<int>(word >> first & ((1U << count) - 1));
}

// Code `index` of an array in which each group of `kGroup` bytes holds its first `kGroup` codes in
// the lowest `kBits` bits of the bytes, its next ones in the bits above those, and so on.
template <int kBits, int kGroup>
int Code(const uint8_t* bytes, int index) {
  constexpr int kPerGroup = kGroup * 8 / kBits;
  return Bits(bytes[index / kPerGroup * kGroup + index % kGroup],
              index % kPerGroup / kGroup * kBits, kBits);
}

// A scale, perhaps a minimum, perhaps 32 fifth bits, and 32 codes of 4 bits.
template <int kBits, bool kHasMinimum>
void DecodeQ4OrQ5(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block);
  const float minimum = kHasMinimum ? LoadHalf(block + 2) : 0;
  const uint8_t* high = block + (kHasMinimum ? 4 : 2);
  const uint8_t* low = high + (kBits == 5 ? 4 : 0);
  for (int i = 0; i < 32; ++i) {
    const int code = Code<4, 16>(low, i) + (kBits == 5 ? 16 * Code<1, 1>(high, i) : 0);
    out[i] = kHasMinimum ? scale * code + minimum : scale * (code - (1 << (kBits - 1)));
  }
}

void ScaleInt8(float scale, const uint8_t* codes, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = scale * static_cast<int8_t>(codes[i]);
}

template <int kFirstCode>
void DecodeQ8(const uint8_t* block, float* out) {
  ScaleInt8(LoadHalf(block), block + kFirstCode, 32, out);
}

void DecodeQ8K(const uint8_t* block, float* out) {
  ScaleInt8(Load<float>(block), block + 4, 256, out);
}

void DecodeQ1(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block);
  for (int i = 0; i < 128; ++i) out[i] = Code<1, 1>(block + 2, i) != 0 ? scale : -scale;
}

void DecodeQ2(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block);
  for (int i = 0; i < 64; ++i) out[i] = scale * (Code<2, 1>(block + 2, i) - 1);
}

void DecodeQ2K(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block + 80);
  const float minimum = LoadHalf(block + 82);
  for (int i = 0; i < 256; ++i) {
    const int factors = block[i / 16];
    out[i] = scale * (factors & 15) * Code<2, 32>(block + 16, i) - minimum * (factors >> 4);
  }
}

void DecodeQ3K(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block + 108);
  for (int i = 0; i < 256; ++i) {
    const int factor = Code<4, 8>(block + 96, i / 16) + 16 * Code<2, 4>(block + 104, i / 16) - 32;
    out[i] = scale * factor * (Code<2, 32>(block + 32, i) + 4 * Code<1, 32>(block, i) - 4);
  }
}

template <int kBits>
void DecodeQ4KOrQ5K(const uint8_t* block, float* out) {
  const uint8_t* high = block + 16;
  const uint8_t* low = high + (kBits == 5 ? 32 : 0);
  for (int group = 0; group < 8; ++group) {
    // Twelve bytes hold a 6-bit factor for each group's scale (0) and minimum (1). Those of the
    // last four groups are split: their two high bits lie above those of the first four.
    const auto factor = [&](int which) {
      const int shared = block[4 + 4 * which + group % 4];
      return group < 4 ? shared & 63 : Bits(block[8 + group], 4 * which, 4) + 16 * (shared >> 6);
    };
    const float scale = LoadHalf(block) * factor(0);
    const float minimum = LoadHalf(block + 2) * factor(1);
    for (int i = 32 * group; i < 32 * (group + 1); ++i) {
      const int code = Code<4, 32>(low, i) + (kBits == 5 ? 16 * Code<1, 32>(high, i) : 0);
      out[i] = scale * code - minimum;
    }
  }
}

void DecodeQ6K(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block + 208);
  for (int i = 0; i < 256; ++i) {
    const int code = Code<4, 64>(block, i) + 16 * Code<2, 32>(block + 128, i) - 32;
    out[i] = scale * static_cast<int8_t>(block[192 + i / 16]) * code;
  }
}

// `2 * kBytes` codes of 4 bits, each of which selects a level.
template <int kBytes>
void ScaleLevels(float scale, const std::array<int8_t, 16>& levels, const uint8_t* codes,
                 float* out) {
  for (int i = 0; i < 2 * kBytes; ++i) out[i] = scale * levels[Code<4, kBytes>(codes, i)];
}

void DecodeIq4Nl(const uint8_t* block, float* out) {
  ScaleLevels<16>(LoadHalf(block), kNonlinearLevels, block + 2, out);
}

void DecodeIq4Xs(const uint8_t* block, float* out) {
  for (int group = 0; group < 8; ++group) {
    const int factor = Code<4, 1>(block + 4, group) + 16 * Code<2, 1>(block + 2, group) - 32;
    ScaleLevels<16>(LoadHalf(block) * factor, kNonlinearLevels, block + 8 + 16 * group,
                    out + 32 * group);
  }
}

void DecodeMxfp4(const uint8_t* block, float* out) {
  ScaleLevels<16>(std::ldexp(1.0f, block[0] - 128), kDoubledFloat4, block + 1, out);
}

// Each group's scale is an unsigned float8e4m3, whose NaN pattern means 0.
void DecodeNvfp4(const uint8_t* block, float* out) {
  for (int group = 0; group < 4; ++group) {
    const int exponent = Bits(block[group], 3, 4);
    const auto mantissa = static_cast<float>(Bits(block[group], 0, 3));
    const float scale =
        exponent == 0 ? std::ldexp(mantissa, -10) : std::ldexp(8 + mantissa, exponent - 11);
    ScaleLevels<8>(block[group] == 0x7f ? 0 : scale, kDoubledFloat4, block + 4 + 8 * group,
                   out + 16 * group);
  }
}

// A byte is a fraction of 256, whose leading digits in base 3 are the codes.
void DecodeTq1(const uint8_t* block, float* out) {
  struct Part {
    int bytes;
    int digits;
  };
  const float scale = LoadHalf(block + 52);
  for (const auto [bytes, digits] : {Part{32, 5}, Part{16, 5}, Part{4, 4}}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
      for (int i = 0; i < bytes; ++i) *out++ = scale * (((block[i] * power & 255) * 3 >> 8) - 1);
    }
    block += bytes;
  }
}

void DecodeTq2(const uint8_t* block, float* out) {
  const float scale = LoadHalf(block + 64);
  for (int i = 0; i < 256; ++i) out[i] = scale * (Code<2, 32>(block, i) - 1);
}

// The codebook formats have 32 lanes of 8 elements in a block, and 4 lanes in a group.
struct Lane {
  // An IQ3 row fills half a lane, so those formats have two.
  std::array<int, 2> rows;
  float scale;
  // Bit i negates element i.
  int signs = 0;
  // Added to the codebook's values.
  float shift = 0;
};

int HexDigit(char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; }

int CodebookValue(const GgufCodebook& codebook, int row, int column) {
  const int bits = 16 / codebook.row_length;
  // In text, the high digit of a byte comes first.
  const char digit = codebook.hex_rows[4 * row + ((column * bits / 4) ^ 1)];
  return codebook.values[Bits(HexDigit(digit), column * bits % 4, bits)];
}

template <const GgufCodebook& kCodebook, Lane (*kReadLane)(const uint8_t* block, int lane)>
void DecodeLanes(const uint8_t* block, float* out) {
  constexpr int kLength = kCodebook.row_length;
  for (int index = 0; index < 32; ++index) {
    const Lane lane = kReadLane(block, index);
    for (int i = 0; i < 8; ++i) {
      const int level = CodebookValue(kCodebook, lane.rows[i / kLength], i % kLength);
      const float value = lane.scale * (level + lane.shift);
      *out++ = Bits(lane.signs, i, 1) != 0 ? -value : value;
    }
  }
}

// Seven sign bits, completed to an even count of negative elements.
int WithParity(int signs) { return signs | (std::popcount(static_cast<unsigned>(signs)) & 1) << 7; }

// A group's word has seven signs for each lane, and above them the group's factor.
Lane LaneOfWord(const uint8_t* block, const uint8_t* word, int lane, float unit) {
  const auto bits = Load<uint32_t>(word);
  return {.scale = LoadHalf(block) * (0.5f + Bits(bits, 28, 4)) * unit,
          .signs = WithParity(Bits(bits, 7 * (lane % 4), 7))};
}

Lane ReadIq2Xxs(const uint8_t* block, int lane) {
  const uint8_t* group = block + 2 + 8 * (lane / 4);
  Lane result = LaneOfWord(block, group + 4, lane, 0.25f);
  result.rows = {group[lane % 4]};
  return result;
}

Lane ReadIq2Xs(const uint8_t* block, int lane) {
  const auto word = Load<uint16_t>(block + 2 + 2 * lane);
  return {.rows = {Bits(word, 0, 9)},
          .scale = LoadHalf(block) * (0.5f + Code<4, 1>(block + 66, lane / 2)) * 0.25f,
          .signs = WithParity(Bits(word, 9, 7))};
}

Lane ReadIq2S(const uint8_t* block, int lane) {
  return {.rows = {block[2 + lane] + 256 * Code<2, 1>(block + 66, lane)},
          .scale = LoadHalf(block) * (0.5f + Code<4, 1>(block + 74, lane / 2)) * 0.25f,
          .signs = block[34 + lane]};
}

Lane ReadIq3Xxs(const uint8_t* block, int lane) {
  Lane result = LaneOfWord(block, block + 66 + 4 * (lane / 4), lane, 0.5f);
  result.rows = {block[2 + 2 * lane], block[3 + 2 * lane]};
  return result;
}

Lane ReadIq3S(const uint8_t* block, int lane) {
  const auto row = [block](int i) { return block[2 + i] + 256 * Code<1, 1>(block + 66, i); };
  return {.rows = {row(2 * lane), row(2 * lane + 1)},
          .scale = LoadHalf(block) * (1 + 2 * Code<4, 1>(block + 106, lane / 4)),
          .signs = block[74 + lane]};
}

float Iq1Shift(int sign_bit) { return sign_bit != 0 ? -0.125f : 0.125f; }

Lane ReadIq1S(const uint8_t* block, int lane) {
  const auto word = Load<uint16_t>(block + 34 + 2 * (lane / 4));
  return {.rows = {block[2 + lane] + 256 * Bits(word, 3 * (lane % 4), 3)},
          .scale = LoadHalf(block) * (1 + 2 * Bits(word, 12, 3)),
          .shift = Iq1Shift(Bits(word, 15, 1))};
}

// Each of four words has four 3-bit factors, and above them a quarter of the block's scale.
Lane ReadIq1M(const uint8_t* block, int lane) {
  const auto word = [block](int i) { return Load<uint16_t>(block + 48 + 2 * i); };
  int scale_bits = 0;
  for (int i = 0; i < 4; ++i) scale_bits |= Bits(word(i), 12, 4) << 4 * i;
  const int high = Code<4, 1>(block + 32, lane);
  const int factor = Bits(word(lane / 8), 3 * (lane % 8 / 2), 3);
  return {.rows = {block[lane] + 256 * Bits(high, 0, 3)},
          .scale = Float16ToFloat(static_cast<uint16_t>(scale_bits)) * (1 + 2 * factor),
          .shift = Iq1Shift(Bits(high, 3, 1))};
}

constexpr GgufFormat kFormats[] = {
    {"gguf:q1_0", 128, 18, DecodeQ1},
    {"gguf:q2_0", 64, 18, DecodeQ2},
    {"gguf:q4_0", 32, 18, DecodeQ4OrQ5<4, false>},
    {"gguf:q4_1", 32, 20, DecodeQ4OrQ5<4, true>},
    {"gguf:q5_0", 32, 22, DecodeQ4OrQ5<5, false>},
    {"gguf:q5_1", 32, 24, DecodeQ4OrQ5<5, true>},
    {"gguf:q8_0", 32, 34, DecodeQ8<2>},
    {"gguf:q8_1", 32, 36, DecodeQ8<4>},
    {"gguf:q2_k", 256, 84, DecodeQ2K},
    {"gguf:q3_k", 256, 110, DecodeQ3K},
    {"gguf:q4_k", 256, 144, DecodeQ4KOrQ5K<4>},
    {"gguf:q5_k", 256, 176, DecodeQ4KOrQ5K<5>},
    {"gguf:q6_k", 256, 210, DecodeQ6K},
    {"gguf:q8_k", 256, 292, DecodeQ8K},
    {"gguf:iq1_s", 256, 50, DecodeLanes<kIq1Codebook, ReadIq1S>},
    {"gguf:iq1_m", 256, 56, DecodeLanes<kIq1Codebook, ReadIq1M>},
    {"gguf:iq2_xxs", 256, 66, DecodeLanes<kIq2XxsCodebook, ReadIq2Xxs>},
    {"gguf:iq2_xs", 256, 74, DecodeLanes<kIq2XsCodebook, ReadIq2Xs>},
    {"gguf:iq2_s", 256, 82, DecodeLanes<kIq2SCodebook, ReadIq2S>},
    {"gguf:iq3_xxs", 256, 98, DecodeLanes<kIq3XxsCodebook, ReadIq3Xxs>},
    {"gguf:iq3_s", 256, 110, DecodeLanes<kIq3SCodebook, ReadIq3S>},
    {"gguf:iq4_nl", 32, 18, DecodeIq4Nl},
    {"gguf:iq4_xs", 256, 136, DecodeIq4Xs},
    {"gguf:tq1_0", 256, 54, DecodeTq1},
    {"gguf:tq2_0", 256, 66, DecodeTq2},
    {"gguf:mxfp4", 32, 17, DecodeMxfp4},
    {"gguf:nvfp4", 64, 36, DecodeNvfp4},
};

}  // namespace

std::span<const GgufFormat> GgufFormats() { return kFormats; }

}  // namespace onnxd
