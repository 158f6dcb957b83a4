// The matmuls of a recurrent layer's inputs and states with one matrix of its weights.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/base/parallel.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

class Projection {
 public:
  // c = a * weights + bias, plus what c held if `accumulates`. A is contiguous, with row stride K.
  struct Operands {
    const float* a;
    int64_t rows;
    float* c;
    int64_t c_stride;
    const float* bias = nullptr;
    bool accumulates = false;
    // Set on alternate time steps. When the matrix does not fit in the cache, reversing the
    // traversal reuses the columns that the previous step left there.
    bool reverse_column_order = false;
  };

  // `weights` is [columns, K].
  static absl::StatusOr<std::shared_ptr<const Projection>> OfFloats(const float* weights,
                                                                    int64_t columns, int64_t k);
  // `weights` is [K, columns] of int8 or uint8, with one scale and zero point or one for each
  // column. A is quantized per tensor, as DynamicQuantizeLinear would.
  static absl::StatusOr<std::shared_ptr<const Projection>> OfInt8(const Tensor& weights,
                                                                  const Tensor& scales,
                                                                  const Tensor& zeros);
  static int64_t Int8ScratchBytes(int64_t rows, int64_t k, int64_t columns, int workers);

  virtual ~Projection() = default;
  virtual void Apply(const Operands& operands, std::byte* scratch, Parallel& parallel) const = 0;
};

}  // namespace onnxd
