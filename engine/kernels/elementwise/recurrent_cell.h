// What recurrent layers do to one sample between their GEMMs.
#pragma once

#include <array>
#include <cstdint>

#include "engine/kernels/elementwise/activation.h"

namespace onnxd::simd {

// One of the functions that ONNX lets a gate have.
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
  // Its alpha and beta serve the other kinds too.
  Activation activation;
};

// `gates` holds a sample's GEMM results plus biases, in ONNX's order, and is overwritten. The
// states `h` and `c` are updated in place.
struct RecurrentCell {
  void StepRnn(float* gates, float* h) const;

  // `peepholes` may be null.
  void StepLstm(float* gates, const float* peepholes, float* c, float* h) const;

  // Activates the update and reset gates, and gives `state` times the reset gate. The two may be
  // the same array.
  void ResetGru(float* gates, const float* state, float* reset_state) const;
  // `recurrence` is the state's share of the candidate.
  void StepGru(float* gates, const float* recurrence, float* h) const;

  int64_t size = 0;
  // f, g and h of the specification.
  std::array<GateFunction, 3> functions;
  // Bounds the gates' sums.
  float clip = Activation::kInfinity;
  bool couples_input_and_forget = false;

 private:
  void Gate(int function, float* sums, int64_t count) const;
};

}  // namespace onnxd::simd
