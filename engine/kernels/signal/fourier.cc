#include "engine/kernels/signal/fourier.h"

#include "engine/base/work_meter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numbers>
#include <utility>

namespace onnxd::simd {
namespace {

using Complex = Fourier::Complex;

// Complex multiplication without std::complex's handling of infinities, which costs a call for each
// product.
Complex Times(Complex a, Complex b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// e to the power of -2 pi i k / n.
Complex Root(int64_t k, int64_t n) {
  return std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(k) / static_cast<double>(n));
}

int64_t WorkingLength(int64_t length) {
  int64_t rest = length;
  for (const int prime : {2, 3, 5}) {
    while (rest % prime == 0) rest /= prime;
  }
  return rest == 1 ? length : static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length - 1));
}

template <int kRadix>
std::array<Complex, kRadix> SmallTransform(const std::array<Complex, kRadix>& x,
                                           const Complex* roots, int64_t root_step) {
  if constexpr (kRadix == 2) {
    return {x[0] + x[1], x[0] - x[1]};
  } else if constexpr (kRadix == 4) {
    const Complex odd = x[1] - x[3];
    const Complex turned(odd.imag(), -odd.real());
    return {(x[0] + x[2]) + (x[1] + x[3]), (x[0] - x[2]) + turned, (x[0] + x[2]) - (x[1] + x[3]),
            (x[0] - x[2]) - turned};
  } else {
    std::array<Complex, kRadix> y;
    for (int k = 0; k < kRadix; ++k) {
      y[k] = x[0];
      for (int j = 1; j < kRadix; ++j) y[k] += Times(x[j], roots[j * k % kRadix * root_step]);
    }
    return y;
  }
}

// One pass of Stockham's algorithm: `stride` interleaved transforms become kRadix times as many.
template <int kRadix>
void Pass(const Complex* from, Complex* to, const Complex* roots, int64_t size, int64_t stride) {
  const int64_t part = size / kRadix;
  for (int64_t start = 0; start < part; start += stride) {
    for (int64_t i = 0; i < stride; ++i) {
      std::array<Complex, kRadix> x;
      for (int j = 0; j < kRadix; ++j) x[j] = from[start + i + j * part];
      const auto y = SmallTransform<kRadix>(x, roots, part);
      to[start * kRadix + i] = y[0];
      for (int k = 1; k < kRadix; ++k)
        to[start * kRadix + k * stride + i] = Times(y[k], roots[start * k]);
    }
  }
}

}  // namespace

int64_t Fourier::TableSize(int64_t length) {
  const int64_t size = WorkingLength(length);
  return size == length ? size : 2 * size + length;
}

int64_t Fourier::WorkSize(int64_t length) { return 2 * WorkingLength(length); }

Fourier::Fourier(int64_t length, Complex* tables, Complex* work, Parallel& parallel)
    : parallel_(parallel), length_(length), size_(WorkingLength(length)), roots_(tables) {
  parallel.ForRanges(size_, 2048, [this](int64_t begin, int64_t end, int /*worker*/) {
    for (int64_t k = begin; k < end; ++k) roots_[k] = Root(k, size_);
  });
  if (size_ == length_) return;
  chirp_spectrum_ = roots_ + size_;
  chirp_ = chirp_spectrum_ + size_;
  std::fill_n(work, size_, Complex());
  WorkMeter meter(parallel);
  for (int64_t k = 0, square = 0; k < length_; ++k) {
    if (meter.ShouldStop(16)) return;
    chirp_[k] = Root(square, 2 * length_);
    work[k] = work[(size_ - k) % size_] = std::conj(chirp_[k]) / static_cast<double>(size_);
    square = (square + 2 * k + 1) % (2 * length_);
  }
  std::copy_n(Butterflies(work, work + size_), size_, chirp_spectrum_);
}

Complex* Fourier::Butterflies(Complex* from, Complex* to) const {
  WorkMeter meter(parallel_);
  for (int64_t stride = 1; stride < size_ && !meter.ShouldStop(size_); std::swap(from, to)) {
    const int64_t rest = size_ / stride;
    const int radix = rest % 4 == 0 ? 4 : rest % 2 == 0 ? 2 : rest % 3 == 0 ? 3 : 5;
    const auto pass = radix == 4 ? Pass<4> : radix == 2 ? Pass<2> : radix == 3 ? Pass<3> : Pass<5>;
    pass(from, to, roots_, size_, stride);
    stride *= radix;
  }
  return from;
}

const Complex* Fourier::Forward(Complex* work) const {
  if (size_ == length_) return Butterflies(work, work + size_);
  for (int64_t k = 0; k < length_; ++k) work[k] = Times(work[k], chirp_[k]);
  std::fill(work + length_, work + size_, Complex());
  // The inverse transform is the forward one between two conjugations.
  const Complex* spectrum = Butterflies(work, work + size_);
  if (WorkMeter(parallel_).ShouldStop(size_)) return work;
  for (int64_t k = 0; k < size_; ++k) work[k] = std::conj(Times(spectrum[k], chirp_spectrum_[k]));
  const Complex* convolved = Butterflies(work, work + size_);
  for (int64_t k = 0; k < length_; ++k) work[k] = Times(std::conj(convolved[k]), chirp_[k]);
  return work;
}

}  // namespace onnxd::simd
