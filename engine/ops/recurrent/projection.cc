#include "engine/ops/recurrent/projection.h"

#include <atomic>

#include "engine/base/status.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/int8/gemm.h"
#include "engine/ops/quantized/linear_quantizer.h"

namespace onnxd {
namespace {

class FloatProjection final : public Projection {
 public:
  explicit FloatProjection(simd::PackedWeights weights) : weights_(std::move(weights)) {}

  void Apply(const Operands& operands, std::byte* /*scratch*/, Parallel& parallel) const override {
    const simd::GemmArgs args = {
        .rows = operands.rows,
        .a = operands.a,
        .a_stride = weights_.k,
        .b = weights_,
        .c = operands.c,
        .c_stride = operands.c_stride,
        .epilogue = {.bias = operands.bias,
                     .residual = operands.accumulates ? operands.c : nullptr,
                     .residual_stride = operands.c_stride}};
    const int64_t size = weights_.k * weights_.columns;
    if (operands.rows > simd::TileRows() || size < simd::CacheFloats() / 2) {
      simd::Gemm(args, parallel);
      return;
    }
    // With few rows, reading the weights takes most of the time. So each thread uses the same slice
    // of the weights at every step, so that the slice stays in its cache.
    const int64_t slices = CeilDiv(weights_.columns, kSlicePanels * simd::PanelWidth());
    const int64_t shares = std::min<int64_t>(
        {parallel.workers(), slices, kMaxShares, size / (simd::CacheFloats() / 4)});
    std::atomic<uint64_t> taken = 0;
    parallel.For(shares, [&](int64_t /*task*/, int worker) {
      int64_t share = worker % shares;
      while ((taken.fetch_or(uint64_t{1} << share) >> share & 1) != 0) share = (share + 1) % shares;
      MultiplySlices(args, slices * share / shares, slices * (share + 1) / shares,
                     operands.reverse_column_order);
    });
  }

 private:
  static constexpr int64_t kSlicePanels = 4;
  static constexpr int64_t kMaxShares = 64;

  void MultiplySlices(const simd::GemmArgs& args, int64_t begin, int64_t end,
                      bool reverse_column_order) const {
    const int64_t width = kSlicePanels * simd::PanelWidth();
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = (reverse_column_order ? begin + end - 1 - i : i) * width;
      simd::Gemm(args.Columns(first, std::min(width, weights_.columns - first)));
    }
  }

  simd::PackedWeights weights_;
};

class Int8Projection final : public Projection {
 public:
  Int8Projection(simd::PackedInt8 weights, Tensor scales, Tensor zeros)
      : weights_(std::move(weights)), scales_(std::move(scales)), zeros_(std::move(zeros)) {}

  void Apply(const Operands& operands, std::byte* scratch, Parallel& parallel) const override {
    const int64_t count = operands.rows * weights_.k;
    auto* a = reinterpret_cast<uint8_t*>(scratch);
    simd::Int8Gemm(
        {.rows = operands.rows,
         .a = a,
         .a_stride = weights_.k,
         .a_quantization = QuantizeDynamically({operands.a, operands.a + count}, a, parallel),
         .b = &weights_,
         .b_zeros = {zeros_.data<uint8_t>(), zeros_.size() > 1},
         .c = operands.c,
         .c_stride = operands.c_stride,
         .epilogue = {.type = DType::kFloat32,
                      .b_scales = {scales_.data<float>(), scales_.size() > 1},
                      .bias = {operands.bias, operands.bias != nullptr},
                      .addend = operands.accumulates ? operands.c : nullptr}},
        scratch + RoundUp(count, kAlignment), parallel);
  }

 private:
  simd::PackedInt8 weights_;
  Tensor scales_;
  Tensor zeros_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Projection>> Projection::OfFloats(const float* weights,
                                                                       int64_t columns, int64_t k) {
  ASSIGN_OR_RETURN(auto packed, simd::PackedWeights::Pack({weights, k, columns, 1, k}));
  return std::make_shared<FloatProjection>(std::move(packed));
}

absl::StatusOr<std::shared_ptr<const Projection>> Projection::OfInt8(const Tensor& weights,
                                                                     const Tensor& scales,
                                                                     const Tensor& zeros) {
  ASSIGN_OR_RETURN(auto packed,
                   simd::PackedInt8::Pack({weights.data<uint8_t>(), weights.dtype() == DType::kInt8,
                                           weights.dim(0), weights.dim(1), weights.dim(1), 1}));
  return std::make_shared<Int8Projection>(std::move(packed), scales, zeros);
}

int64_t Projection::Int8ScratchBytes(int64_t rows, int64_t k, int64_t columns, int workers) {
  return RoundUp(rows * k, kAlignment) + simd::Int8GemmScratchBytes({rows, k, columns}, workers);
}

}  // namespace onnxd
