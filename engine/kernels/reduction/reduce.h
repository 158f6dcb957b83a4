// Float32 kernels that reduce a range of elements: reductions, softmax and normalization. An output
// is the same array as the input, or does not overlap it.
#pragma once

#include <cstdint>

namespace onnxd::simd {

// kMin and kMax give NaN if any element is NaN.
enum class ReduceKind : uint8_t { kSum, kSumOfSquares, kSumOfMagnitudes, kMin, kMax };

// One result for each of `rows` consecutive rows of `size` elements.
void ReduceRows(ReduceKind kind, const float* in, int64_t rows, int64_t size, float* out);
// One result for each of `columns` neighbouring columns of `size` elements, `stride` apart.
void ReduceColumns(ReduceKind kind, const float* in, int64_t size, int64_t stride, int64_t columns,
                   float* out);

// Softmax or its logarithm, over rows or columns as above.
void SoftmaxRows(const float* in, int64_t rows, int64_t size, bool logarithm, float* out);
void SoftmaxColumns(const float* in, int64_t size, int64_t stride, int64_t columns, bool logarithm,
                    float* out);

template <typename T>
struct Moments {
  T mean;
  // The mean square of the distances from `mean`.
  T variance;
};
// Without `centered` the mean is taken as 0.
Moments<float> MomentsOf(const float* in, int64_t size, bool centered);

// out[i] = ((in[i] - mean) * factor + shift) * scale[i] + bias[i]. Scale and bias may be null.
template <typename T>
struct Rescaling {
  T mean = 0;
  T factor = 1;
  T shift = 0;
  const T* scale = nullptr;
  const T* bias = nullptr;
};
void Rescale(const float* in, int64_t size, const Rescaling<float>& rescaling, float* out);

}  // namespace onnxd::simd
