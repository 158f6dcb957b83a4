// The discrete Fourier transform of any length, in O(n log n).
#pragma once

#include <complex>
#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd::simd {

class Fourier {
 public:
  using Complex = std::complex<double>;

  // The sizes, in complex numbers, of the tables and of one thread's work area.
  static int64_t TableSize(int64_t length);
  static int64_t WorkSize(int64_t length);

  // Fills `tables`, which must outlive this object. The length is at least 1. Long transforms stop,
  // with meaningless results, once `parallel` is interrupted.
  Fourier(int64_t length, Complex* tables, Complex* work, Parallel& parallel);

  // Transforms the signal at the start of `work`, and returns where in `work` the spectrum is.
  // Threads may share the object, each with a work area of its own.
  const Complex* Forward(Complex* work) const;

 private:
  Complex* Butterflies(Complex* from, Complex* to) const;

  const Parallel& parallel_;
  int64_t length_;
  // A length with a large prime factor becomes a convolution of this size (Bluestein's algorithm).
  int64_t size_;
  Complex* roots_;
  Complex* chirp_ = nullptr;
  Complex* chirp_spectrum_ = nullptr;
};

}  // namespace onnxd::simd
