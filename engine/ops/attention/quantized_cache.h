// The keys or the values of a KV cache as symmetric 8-bit or 4-bit integers, in ONNX Runtime's
// format: int8, or uint8 that holds two 4-bit values, each offset by 8, the first in the low
// nibble.
#pragma once

#include <cstdint>

#include "engine/ops/attention/heads.h"

namespace onnxd {

class CacheQuantizer {
 public:
  static DType StoredType(int64_t bits) { return bits == 8 ? DType::kInt8 : DType::kUint8; }

  // `scales` is float32, and holds one number or [heads, head_size].
  CacheQuantizer(int64_t bits, Tensor scales) : bits_(bits), scales_(std::move(scales)) {}

  // The result is a cache of the operand's tokens. With 4 bits, the head size must be even.
  absl::StatusOr<Tensor> Quantize(const Operand& operand, Parallel& parallel) const;
  absl::StatusOr<Tensor> Dequantize(const Tensor& cache, Parallel& parallel) const;

 private:
  float Scale(int64_t channel) const {
    return scales_.data<float>()[scales_.size() == 1 ? 0 : channel];
  }

  int64_t bits_;
  Tensor scales_;
};

}  // namespace onnxd
