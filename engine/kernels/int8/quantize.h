// Conversion between floats and 8-bit integers, with one scale and zero point.
#pragma once

#include <cstdint>

namespace onnxd::simd {

// A quantized value q stands for (q - zero_point) * scale.
struct Int8Quantization {
  // Kernels work on uint8. XOR with this adds 128 to an int8, or subtracts it again.
  uint8_t flip() const { return is_signed ? 0x80 : 0; }
  int32_t unsigned_zero() const { return zero_point + flip(); }

  float scale = 1;
  int32_t zero_point = 0;
  bool is_signed = false;
};

// Divides, rounds ties to even and saturates. NaN becomes the lowest value.
void Quantize(const float* in, int64_t count, Int8Quantization quantization, uint8_t* out);
void Dequantize(const uint8_t* in, int64_t count, Int8Quantization quantization, float* out);

// The narrowest range that holds 0 and all non-NaN values.
struct ValueRange {
  // The scale and zero point that map the range onto uint8, as in DynamicQuantizeLinear.
  Int8Quantization ToQuantization() const;

  float low = 0;
  float high = 0;
};
ValueRange RangeWithZero(const float* in, int64_t count);

// Dequantizes unsigned values of 2, 4 or 8 bits, packed from the lowest bits up, in blocks that
// each have a scale and a zero point. A block's size is a multiple of 16.
void DequantizeBlocks(const uint8_t* in, int bits, int64_t blocks, int64_t block_size,
                      const float* scales, const float* zeros, float* out);

}  // namespace onnxd::simd
