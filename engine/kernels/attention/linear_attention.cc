#include "engine/kernels/attention/linear_attention.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/attention/linear_attention.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/attention/score_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

void UpdateOnTarget(const LinearAttentionToken& token, float* state, float* scratch) {
  const int64_t width = token.value_size;
  if (token.decay != nullptr) {
    const int64_t groups = token.decay_step == 0 ? 1 : token.key_size;
    const int64_t size = token.decay_step == 0 ? token.key_size * width : width;
    for (int64_t i = 0; i < groups; ++i) ScaleRow(state + i * size, size, std::exp(token.decay[i]));
  }
  const float* update = token.value;
  if (token.rate != nullptr) {
    SumWeightedRows(token.key, state, width, token.key_size, width, scratch);
    const float rate = *token.rate;
    for (int64_t i = 0; i < width; ++i) scratch[i] = rate * (token.value[i] - scratch[i]);
    update = scratch;
  }
  for (int64_t i = 0; i < token.key_size; ++i)
    AddWeightedRows<1>(token.key + i, update, 0, width, state + i * width);
}

void ReadOnTarget(const float* state, int64_t key_size, int64_t value_size, const float* query,
                  float scale, float* output) {
  SumWeightedRows(query, state, value_size, key_size, value_size, output);
  ScaleRow(output, value_size, scale);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(UpdateOnTarget);
HWY_EXPORT(ReadOnTarget);

void UpdateLinearState(const LinearAttentionToken& token, float* state, float* scratch) {
  HWY_DYNAMIC_DISPATCH(UpdateOnTarget)(token, state, scratch);
}

void ReadLinearState(const float* state, int64_t key_size, int64_t value_size, const float* query,
                     float scale, float* output) {
  HWY_DYNAMIC_DISPATCH(ReadOnTarget)(state, key_size, value_size, query, scale, output);
}

}  // namespace onnxd::simd
#endif
