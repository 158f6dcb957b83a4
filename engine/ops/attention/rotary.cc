#include "engine/ops/attention/rotary.h"

#include <algorithm>

#include "engine/kernels/elementwise/rotate_halves.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

void RotateHead(const float* in, const RotaryTables& tables, int64_t position, float* out) {
  const float* cosines = tables.cosines + position * tables.pairs;
  const float* sines = tables.sines + position * tables.pairs;
  if (!tables.interleaved) {
    return simd::RotateHalves(in, tables.pairs, {cosines, sines}, {cosines, sines}, out);
  }
  for (int64_t i = 0; i < tables.pairs; ++i) {
    const float real = in[2 * i];
    const float imaginary = in[2 * i + 1];
    out[2 * i] = cosines[i] * real - sines[i] * imaginary;
    out[2 * i + 1] = sines[i] * real + cosines[i] * imaginary;
  }
}

}  // namespace

absl::Status CheckPosition(int64_t position, int64_t positions) {
  if (position >= 0 && position < positions) return absl::OkStatus();
  return Invalid("position %d is outside [0, %d]", position, positions - 1);
}

absl::Status CheckRotatedSize(int64_t rotated, int64_t head_size) {
  if (!IsKnown(rotated) || (rotated % 2 == 0 && (!IsKnown(head_size) || rotated <= head_size)))
    return absl::OkStatus();
  return Invalid("the %d rotated elements must be an even number, and fit in a head", rotated);
}

absl::Status Rotate(const Heads& sizes, const simd::HeadArray<const float>& in,
                    const RotaryTables& tables,
                    absl::FunctionRef<int64_t(int64_t, int64_t)> position_of,
                    const simd::HeadArray<float>& out, Parallel& parallel) {
  if (sizes.hidden_size() == 0) return absl::OkStatus();
  const int64_t tokens = sizes.batch * sizes.tokens;
  for (int64_t i = 0; i < tokens; ++i) {
    RETURN_IF_ERROR(
        CheckPosition(position_of(i / sizes.tokens, i % sizes.tokens), tables.positions));
  }
  const int64_t rotated = 2 * tables.pairs;
  ForEachLine({tokens, sizes.hidden_size(), 1}, parallel, [&](int64_t i, int64_t /*first*/) {
    const int64_t sample = i / sizes.tokens;
    const int64_t token = i % sizes.tokens;
    const int64_t position = position_of(sample, token);
    for (int64_t head = 0; head < sizes.heads; ++head) {
      const float* from = in.At(sample, head, token);
      float* to = out.At(sample, head, token);
      RotateHead(from, tables, position, to);
      if (from != to) std::copy(from + rotated, from + sizes.head_size, to + rotated);
    }
  });
  return absl::OkStatus();
}

}  // namespace onnxd
