#include "engine/ops/attention/quantized_cache.h"

#include <cmath>

#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

constexpr int kInt4Offset = 8;

// Rounds to even and saturates. A scale of 0 counts as 1, and NaN gives the lowest number.
int QuantizeNumber(float number, float scale, int64_t bits) {
  const float limit = bits == 8 ? 128 : 8;
  const float rounded = std::nearbyint(scale != 0 ? number * (1 / scale) : number);
  return static_cast<int>(std::fmin(std::fmax(rounded, -limit), limit - 1));
}

}  // namespace

absl::StatusOr<Tensor> CacheQuantizer::Quantize(const Operand& operand, Parallel& parallel) const {
  const Heads& sizes = operand.sizes;
  const int64_t bytes = sizes.head_size * bits_ / 8;
  ASSIGN_OR_RETURN(Tensor cache, Tensor::Allocate(StoredType(bits_), Shape{sizes.batch, sizes.heads,
                                                                           sizes.tokens, bytes}));
  if (cache.size() == 0) return cache;
  const simd::HeadArray<const float> numbers = operand.array();
  ForEachLine(SplitAt(cache.shape(), 3), parallel, [&](int64_t line, int64_t first) {
    const int64_t head = line / sizes.tokens % sizes.heads;
    const float* in = numbers.At(line / sizes.tokens / sizes.heads, head, line % sizes.tokens);
    const auto quantize = [&](int64_t i) {
      return QuantizeNumber(in[i], Scale(head * sizes.head_size + i), bits_);
    };
    uint8_t* out = cache.mutable_data<uint8_t>() + first;
    for (int64_t i = 0; i < bytes; ++i) {
      out[i] = static_cast<uint8_t>(bits_ == 8 ? quantize(i)
                                               : (quantize(2 * i) + kInt4Offset) |
                                                     (quantize(2 * i + 1) + kInt4Offset) << 4);
    }
  });
  return cache;
}

absl::StatusOr<Tensor> CacheQuantizer::Dequantize(const Tensor& cache, Parallel& parallel) const {
  const int64_t head_size = cache.dim(3) * 8 / bits_;
  const Shape shape = {cache.dim(0), cache.dim(1), cache.dim(2), head_size};
  ASSIGN_OR_RETURN(Tensor numbers, Tensor::Allocate(DType::kFloat32, shape));
  if (numbers.size() == 0) return numbers;
  ForEachLine(SplitAt(shape, 3), parallel, [&](int64_t line, int64_t first) {
    const int64_t first_channel = line / shape[2] % shape[1] * head_size;
    const uint8_t* in = cache.data<uint8_t>() + line * cache.dim(3);
    float* out = numbers.mutable_data<float>() + first;
    for (int64_t i = 0; i < head_size; ++i) {
      const int stored = bits_ == 8 ? int{static_cast<int8_t>(in[i])}
                                    : (in[i / 2] >> (i % 2 * 4) & 0xF) - kInt4Offset;
      out[i] = static_cast<float>(stored) * Scale(first_channel + i);
    }
  });
  return numbers;
}

}  // namespace onnxd
