#include "engine/kernels/elementwise/recurrent_cell.h"

#include <algorithm>
#include <cmath>

namespace onnxd::simd {
namespace {

void AddProducts(const float* a, const float* b, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += a[i] * b[i];
}

}  // namespace

void GateFunction::Apply(float* values, int64_t count) const {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  const auto map = [&](auto function) { std::transform(values, values + count, values, function); };
  switch (kind) {
    case Kind::kActivation:
      return Activate(activation, values, count, values);
    case Kind::kAffine:
      return map([=](float x) { return alpha * x + beta; });
    case Kind::kThresholdedRelu:
      return map([=](float x) { return x > alpha ? x : 0; });
    case Kind::kScaledTanh:
      return map([=](float x) { return alpha * std::tanh(beta * x); });
    case Kind::kElu:
      return map([=](float x) { return x >= 0 ? x : alpha * std::expm1(x); });
    case Kind::kSoftsign:
      return map([](float x) { return x / (1 + std::abs(x)); });
    case Kind::kSoftplus:
      return map([](float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); });
  }
}

void RecurrentCell::Gate(int function, float* sums, int64_t count) const {
  if (std::isfinite(clip)) Activate(Activation::Clip(-clip, clip), sums, count, sums);
  functions[function].Apply(sums, count);
}

void RecurrentCell::StepRnn(float* gates, float* h) const {
  Gate(0, gates, size);
  std::copy_n(gates, size, h);
}

void RecurrentCell::StepLstm(float* gates, const float* peepholes, float* c, float* h) const {
  const int64_t n = size;
  float* input = gates;
  float* output = gates + n;
  float* forget = gates + 2 * n;
  float* candidate = gates + 3 * n;
  if (peepholes == nullptr) {
    Gate(0, gates, 3 * n);
  } else {
    AddProducts(peepholes, c, n, input);
    AddProducts(peepholes + 2 * n, c, n, forget);
    Gate(0, input, n);
    Gate(0, forget, n);
  }
  if (couples_input_and_forget)
    std::transform(input, input + n, forget, [](float x) { return 1 - x; });
  Gate(1, candidate, n);
  for (int64_t i = 0; i < n; ++i) c[i] = forget[i] * c[i] + input[i] * candidate[i];
  if (peepholes != nullptr) {
    AddProducts(peepholes + n, c, n, output);
    Gate(0, output, n);
  }
  std::copy_n(c, n, h);
  functions[2].Apply(h, n);
  for (int64_t i = 0; i < n; ++i) h[i] *= output[i];
}

void RecurrentCell::ResetGru(float* gates, const float* state, float* reset_state) const {
  Gate(0, gates, 2 * size);
  const float* reset = gates + size;
  for (int64_t i = 0; i < size; ++i) reset_state[i] = reset[i] * state[i];
}

void RecurrentCell::StepGru(float* gates, const float* recurrence, float* h) const {
  const float* update = gates;
  float* candidate = gates + 2 * size;
  for (int64_t i = 0; i < size; ++i) candidate[i] += recurrence[i];
  Gate(1, candidate, size);
  for (int64_t i = 0; i < size; ++i) h[i] = (1 - update[i]) * candidate[i] + update[i] * h[i];
}

}  // namespace onnxd::simd
