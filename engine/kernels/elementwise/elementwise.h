// Float32 arithmetic, element by element.
#pragma once

#include <array>
#include <cstdint>

namespace onnxd::simd {

// A 2-D block of a broadcast operation. The output is dense, and may alias an operand that is also
// dense.
struct ElementBlock {
  // Element (row, column) is at data + row * row_stride + column * step, where step is 0 or 1.
  struct Operand {
    const void* data;
    int64_t row_stride;
    int64_t step;
  };

  template <typename T>
  const T* row_of(int operand, int64_t row) const {
    return static_cast<const T*>(in[operand].data) + row * in[operand].row_stride;
  }
  template <typename T>
  T* out_row(int64_t row) const {
    return static_cast<T*>(out) + row * columns;
  }

  std::array<Operand, 3> in;
  void* out;
  int64_t rows;
  int64_t columns;
};

// Min and Max give NaN if either operand is NaN. kPRelu is a < 0 ? a * b : a.
enum class BinaryKind : uint8_t { kAdd, kSub, kMul, kDiv, kMin, kMax, kPRelu };
void Binary(BinaryKind kind, const ElementBlock& block);

// Floats in, bools out.
enum class Comparison : uint8_t { kEqual, kLess, kLessOrEqual, kGreater, kGreaterOrEqual };
void Compare(Comparison comparison, const ElementBlock& block);

// Where: operand 0 is bool, and selects operand 1 if true and operand 2 if false. Operands 1 and 2
// may have any 4-byte type.
void Select(const ElementBlock& block);

// The functions that are not activations of activation.h.
enum class UnaryKind : uint8_t {
  kAbs,
  kNeg,
  kFloor,
  kCeil,
  kRound,  // Ties go to even.
  kSqrt,
  kReciprocal,
  kSquare,
  kCube,
  kExp,
  kLog,
  kErf,
  kSoftsign,
  kSoftplus,
  kMish,
  kSin,
  kCos,
  kSelu,  // beta * (x > 0 ? x : alpha * (exp(x) - 1))
};

struct UnaryFunction {
  UnaryKind kind;
  float alpha = 0;
  float beta = 0;
};

// `in` and `out` are the same or do not overlap.
void Unary(const UnaryFunction& function, const float* in, int64_t count, float* out);

}  // namespace onnxd::simd
