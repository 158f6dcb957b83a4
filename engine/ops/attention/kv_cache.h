// Builds the present keys or values of an attention node from its past and its new tokens. A cache
// is a tensor of [batch, heads, capacity, head_size], of any element type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "engine/base/parallel.h"
#include "engine/kernels/attention/attention.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// What one sample's present cache holds: `kept` past tokens and then `added` new ones.
struct CacheUpdate {
  int64_t kept;
  int64_t added;
  // The number of past tokens dropped before the kept ones.
  int64_t evicted = 0;
  // If true, the rest of the capacity is copied from the same positions in the past. Otherwise it
  // is zero-filled.
  bool copies_rest = false;
};

// The same array with strides in bytes.
simd::HeadArray<const std::byte> AsBytes(const simd::HeadArray<const float>& array);

// `past` may be null if nothing is read from it. The caller has checked that each update fits.
void UpdateCache(const Tensor& past, const simd::HeadArray<const std::byte>& added,
                 absl::FunctionRef<CacheUpdate(int64_t sample)> update_of, Tensor& present,
                 Parallel& parallel);

// For beam search: a copy of a float32 cache in which each of the first `length` tokens of a beam
// comes from the beam that `indirection`, int32 [batch / beams, beams, capacity], names for it.
absl::StatusOr<Tensor> FollowBeams(const Tensor& cache, const Tensor& indirection, int64_t length);

}  // namespace onnxd
