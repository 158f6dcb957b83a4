// The elementwise gate arithmetic of recurrent layers, applied to one sample between GEMMs.
#pragma once

#include <array>
#include <cstdint>

#include "engine/kernels/elementwise/activation.h"

namespace onnxd::simd {

// One of the gate activations that ONNX allows.
struct GateFunction {
  enum class Kind : uint8_t {
    kActivation,
    kAffine,
    kThresholdedRelu,
    kScaledTanh,
    kElu,
    kSoftsign,
    kSoftplus,
  };

  void Apply(float* values, int64_t count) const;

  Kind kind = Kind::kActivation;
  // The other kinds also keep their alpha and beta here.
  Activation activation;
};

// `gates` holds a sample's GEMM results plus biases, in ONNX's order, and is overwritten. The
// states `h` and `c` are updated in place.
struct RecurrentCell {
  void StepRnn(float* gates, float* h) const;

  // `peepholes` may be null.
  void StepLstm(float* gates, const float* peepholes, float* c, float* h) const;

  // Activates the update and reset gates, and writes `state` times the reset gate to `reset_state`.
  // `state` and `reset_state` may be the same array.
  void ResetGru(float* gates, const float* state, float* reset_state) const;
  // `recurrence` is the hidden state's contribution to the candidate.
  void StepGru(float* gates, const float* recurrence, float* h) const;

  int64_t size = 0;
  // f, g and h of the specification.
  std::array<GateFunction, 3> functions;
  // The clip threshold for the gates' pre-activations.
  float clip = Activation::kInfinity;
  bool couples_input_and_forget = false;

 private:
  void Gate(int function, float* sums, int64_t count) const;
};

}  // namespace onnxd::simd
