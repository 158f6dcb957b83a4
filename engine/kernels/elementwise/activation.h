// The activations that kernels can apply to their results while those are still in cache.
#pragma once

#include <cstdint>
#include <limits>

namespace onnxd::simd {

enum class ActivationKind : uint8_t {
  kNone,
  kRelu,
  kClip,         // min(max(x, alpha), beta)
  kLeakyRelu,    // x < 0 ? alpha * x : x
  kSigmoid,      // 1 / (1 + exp(-x))
  kTanh,         //
  kSilu,         // x * sigmoid(alpha * x)
  kHardSigmoid,  // min(max(alpha * x + beta, 0), 1)
  kHardSwish,    // x * hard sigmoid
  kGelu,         // x * (1 + erf(x / sqrt(2))) / 2
  kGeluTanh,     // The approximation of kGelu by tanh.
};

// Every kind maps NaN to NaN.
struct Activation {
  using Kind = ActivationKind;

  static constexpr Activation Relu() { return {Kind::kRelu}; }
  static constexpr Activation Clip(float low, float high) { return {Kind::kClip, low, high}; }
  static constexpr Activation LeakyRelu(float slope) { return {Kind::kLeakyRelu, slope}; }
  static constexpr Activation Sigmoid() { return {Kind::kSigmoid}; }
  static constexpr Activation Tanh() { return {Kind::kTanh}; }
  static constexpr Activation Silu(float alpha = 1) { return {Kind::kSilu, alpha}; }
  static constexpr Activation HardSigmoid(float alpha, float beta) {
    return {Kind::kHardSigmoid, alpha, beta};
  }
  static constexpr Activation HardSwish() { return {Kind::kHardSwish, 1.0f / 6, 0.5f}; }
  static constexpr Activation Gelu() { return {Kind::kGelu}; }
  static constexpr Activation GeluTanh() { return {Kind::kGeluTanh}; }

  constexpr bool is_none() const { return kind == Kind::kNone; }

  // A clamp costs a kernel two instructions. Kernels apply the other kinds in a second pass.
  constexpr bool is_clamp() const { return kind == Kind::kRelu || kind == Kind::kClip; }
  constexpr bool needs_sweep() const { return !is_none() && !is_clamp(); }
  // The bounds of a clamp; infinite for the other kinds.
  constexpr float low() const { return kind == Kind::kClip ? alpha : is_clamp() ? 0 : -kInfinity; }
  constexpr float high() const { return kind == Kind::kClip ? beta : kInfinity; }

  constexpr bool operator==(const Activation&) const = default;

  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  Kind kind = Kind::kNone;
  float alpha = 0;
  float beta = 0;
};

// `in` and `out` are the same or do not overlap.
void Activate(const Activation& activation, const float* in, int64_t count, float* out);

// Applies the activation in place to `rows` rows of `columns` elements that start `stride` elements
// apart.
void ActivateRows(const Activation& activation, float* data, int64_t rows, int64_t columns,
                  int64_t stride);

}  // namespace onnxd::simd
