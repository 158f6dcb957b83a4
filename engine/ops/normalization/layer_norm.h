// Normalization of contiguous rows by their own mean and variance.
#pragma once

#include <cmath>
#include <cstdint>

#include "engine/graph/operator.h"
#include "engine/kernels/reduction/reduce.h"

namespace onnxd {

// The kernels of reduce.h, for float64 too.
using simd::MomentsOf;
using simd::Rescale;
simd::Moments<double> MomentsOf(const double* in, int64_t size, bool centered);
void Rescale(const double* in, int64_t size, const simd::Rescaling<double>& rescaling, double* out);

// Normalizes a row to mean 0 (if `centered`) and variance 1.
template <typename T>
simd::Rescaling<T> Standardizing(const T* in, int64_t size, bool centered, float epsilon) {
  const simd::Moments<T> moments = MomentsOf(in, size, centered);
  return {.mean = moments.mean, .factor = 1 / std::sqrt(moments.variance + epsilon)};
}

// LayerNormalization and, if not `centered`, RMSNormalization. The scale (input 1) and the bias
// (input 2) are optional, and broadcast to input 0. The optional outputs are the mean, if
// `centered`, and the inverse standard deviation.
class LayerNorm final : public Operator {
 public:
  struct Options {
    int64_t axis = -1;
    float epsilon = 0;
    bool centered = true;
  };

  explicit LayerNorm(const Options& options) : options_(options) {}

  const Options& options() const { return options_; }

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;

 private:
  template <typename T>
  Kernel PrepareFor(const PrepareContext& ctx) const;

  Options options_;
};

}  // namespace onnxd
