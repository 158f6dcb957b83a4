// How many requests one packed run takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "engine/graph/report.h"

namespace onnxd {

// With more tokens than this for each thread, reading the weights is a small part of a run, and the
// activations no longer stay in the L2 cache.
inline constexpr int64_t kPackedTokensPerThread = 256;

// The product of an input's dynamic dimensions, such as batch size times length. A request has as
// many tokens as its largest input. `shape` must fit `spec`.
inline int64_t TokenCount(const ValueSpec& spec, Dims shape) {
  int64_t tokens = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!spec.has_rank || !IsKnown(spec.shape[axis])) tokens = MultiplySizes(tokens, shape[axis]);
  }
  return std::max<int64_t>(tokens, 1);
}

}  // namespace onnxd
