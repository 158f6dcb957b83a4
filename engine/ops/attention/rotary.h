// Rotary position embedding: each pair of a head's elements is rotated by an angle that depends on
// the token's position.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "engine/ops/attention/heads.h"

namespace onnxd {

struct RotaryTables {
  // The cosine and sine tables are both [positions, pairs]. A head's elements after the first 2 *
  // pairs stay as they are.
  const float* cosines;
  const float* sines;
  int64_t positions;
  int64_t pairs;
  // If true, pair i is elements 2i and 2i + 1. Otherwise it is elements i and pairs + i.
  bool interleaved;
};

// Refuses a position that is not in a table of `positions` rows.
absl::Status CheckPosition(int64_t position, int64_t positions);

// Refuses a rotated size that is odd or larger than a head. Either may be unknown.
absl::Status CheckRotatedSize(int64_t rotated, int64_t head_size);

// `in` and `out` are the same or do not overlap. A position outside the tables is an error.
absl::Status Rotate(const Heads& sizes, const simd::HeadArray<const float>& in,
                    const RotaryTables& tables,
                    absl::FunctionRef<int64_t(int64_t sample, int64_t token)> position_of,
                    const simd::HeadArray<float>& out, Parallel& parallel);

}  // namespace onnxd
