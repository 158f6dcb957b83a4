#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "engine/base/parallel.h"
#include "engine/graph/value_info.h"
#include "engine/kernels/elementwise/elementwise.h"

namespace onnxd {

// The strides, in elements, with which a dense array of `shape` is read as one of `rank` axes that
// it broadcasts to: 0 along the axes where it has one element.
Shape BroadcastStrides(Dims shape, int rank);

// Refuses a shape that is known not to broadcast unidirectionally to `target`. `name` is the
// operand's name.
absl::Status CheckBroadcastsTo(std::string_view name, Dims shape, Dims target);

// The walk over a dense output and up to three operands that broadcast to it, planned once.
class BroadcastLoop {
 public:
  struct Array {
    Array(DType type, Dims dims) : dtype(type), shape(dims) {}
    Array(const ValueInfo& info)  // NOLINT(google-explicit-constructor)
        : Array(info.dtype, info.shape) {}

    DType dtype;
    Dims shape;
  };
  using Body = absl::FunctionRef<void(const simd::ElementBlock&)>;

  BroadcastLoop(const Array& output, std::initializer_list<Array> operands);

  // Calls `body` for blocks that cover the output, on several threads if it is large.
  void Run(const std::array<const void*, 3>& operands, void* output, Parallel& parallel,
           Body body) const;
  // For two float32 operands.
  void Run(simd::BinaryKind kind, const float* a, const float* b, float* output,
           Parallel& parallel) const;

 private:
  struct Axis {
    int64_t size = 1;
    std::array<int64_t, 3> strides = {};
  };

  void RunRange(const std::array<const void*, 3>& operands, void* output, int64_t begin,
                int64_t end, Body body) const;

  // Innermost first, with neighbours merged where possible. There are at least two.
  absl::InlinedVector<Axis, 3> axes_;
  std::array<int64_t, 3> widths_ = {};
  int64_t output_width_;
  int64_t size_;
};

// The scalar form of the kernels of elementwise.h, for any types: out = function(a, b).
template <typename A, typename B, typename Function>
void ForEachPair(const simd::ElementBlock& block, Function function) {
  using Result = decltype(function(A(), B()));
  const int64_t columns = block.columns;
  const int64_t a_step = block.in[0].step;
  const int64_t b_step = block.in[1].step;
  for (int64_t row = 0; row < block.rows; ++row) {
    const A* a = block.row_of<A>(0, row);
    const B* b = block.row_of<B>(1, row);
    auto* out = block.out_row<Result>(row);
    for (int64_t i = 0; i < columns; ++i) out[i] = function(a[i * a_step], b[i * b_step]);
  }
}

}  // namespace onnxd
