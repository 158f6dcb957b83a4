// Helpers that fill tensors whose element type is chosen by the node.
#pragma once

#include <algorithm>
#include <optional>

#include "engine/base/work_meter.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/operands.h"

namespace onnxd {

// An optional attribute that names an element type that numbers can be converted to.
inline std::optional<DType> ReadNumberType(NodeReader& node, std::string_view name) {
  if (!node.Has(name)) return std::nullopt;
  const DType type = node.ElementType(name);
  if (!kRealTypes.contains(type)) {
    node.Refuse(Invalid("attribute \"%s\" must be a real number type, but is %v", name, type));
  }
  return type;
}

// Sets every element to the one at `element`.
inline void Fill(const void* element, Tensor& tensor, Parallel& parallel) {
  simd::StridedCopy(tensor.dtype(), Shape{tensor.size()}, Shape{0})
      .Run(element, tensor.mutable_data(), parallel);
}

// Sets element i to `element(i)`, a T, converted. It is called in order, until the run is
// interrupted.
template <typename T, typename Function>
void Generate(Tensor& tensor, const Parallel& parallel, Function element) {
  constexpr int64_t kPiece = 256;
  T piece[kPiece];
  WorkMeter meter(parallel);
  for (int64_t start = 0; start < tensor.size() && !meter.ShouldStop(16 * kPiece);
       start += kPiece) {
    const int64_t count = std::min(kPiece, tensor.size() - start);
    for (int64_t i = 0; i < count; ++i) piece[i] = element(start + i);
    simd::Convert(DTypeOf<T>(), piece, count, tensor.dtype(),
                  tensor.mutable_data() + start * ElementSize(tensor.dtype()));
  }
}

}  // namespace onnxd
