// Shapes, and the arithmetic on them that every layer needs.
//
// A dimension is known (0 or more), kUnknown, or a symbol (below kUnknown). Two equal symbols stand
// for the same size; two kUnknowns may differ. Symbols and kUnknown occur only before a run.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"

namespace onnxd {

using Shape = absl::InlinedVector<int64_t, 6>;
using Dims = std::span<const int64_t>;

inline constexpr int64_t kUnknown = -1;

// No tensor has more elements, even with its zero dimensions left out. So the product of a tensor's
// dimensions and its element size cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

constexpr bool IsKnown(int64_t size) { return size >= 0; }
bool IsKnown(Dims shape);

// Whether the sizes are certain to be equal, or certain to differ, in every run.
constexpr bool SurelyEqual(int64_t a, int64_t b) { return a == b && a != kUnknown; }
constexpr bool SurelyDiffer(int64_t a, int64_t b) { return a != b && IsKnown(a) && IsKnown(b); }

// Sum and product of two sizes. Where an operand is not known, neither is the result, unless the
// other operand determines it. Overflow saturates, and the shape is then refused as too large.
int64_t AddSizes(int64_t a, int64_t b);
int64_t MultiplySizes(int64_t a, int64_t b);

// The product of all the sizes, as MultiplySizes gives it.
int64_t ElementCount(Dims shape);

// Refuses a shape whose known sizes break kMaxElements.
absl::Status CheckElementCount(Dims shape);

// Row-major, in elements.
Shape Strides(Dims shape);

// Checks that `axis` is in [-rank, rank), and returns it as a non-negative index.
absl::StatusOr<int> ResolveAxis(int64_t axis, int64_t rank);

// NumPy's broadcasting.
absl::StatusOr<Shape> Broadcast(Dims a, Dims b);

// A known shape seen as [outer, size, inner] around one axis.
struct AxisSplit {
  int64_t outer;
  int64_t size;
  int64_t inner;
};
AxisSplit SplitAt(Dims shape, int axis);

// "[2,?,3]".
std::string ShapeString(Dims shape);

}  // namespace onnxd
