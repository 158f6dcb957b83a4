// Operands of attention that are split into heads, and checks that the attention operators share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "engine/graph/node_reader.h"
#include "engine/graph/operator.h"
#include "engine/kernels/attention/attention.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/elementwise/broadcast_loop.h"

namespace onnxd {

// An operand of [batch, heads, tokens, head_size], or of [batch, tokens, heads * head_size] if it
// is `token_major`. At load its sizes may be symbolic.
struct Heads {
  // `heads` is the value of the head-count attribute, or 0 if it is not given.
  static absl::StatusOr<Heads> Of(std::string_view name, Dims shape, int64_t heads);

  // Selects heads from a token-major operand that packs queries, keys and values together: those
  // at `first`, `first + step` and so on.
  Heads Unpack(int64_t first, int64_t count, int64_t step = 1) const;
  // The same dimensions as a standalone, unpacked tensor.
  Heads Dense() const { return {batch, heads, tokens, head_size, token_major}; }
  // [batch, heads, tokens, head_size], as in a KV cache.
  Heads Cached(int64_t length) const { return {batch, heads, length, head_size, false}; }

  Shape shape() const;
  int64_t hidden_size() const { return MultiplySizes(heads, head_size); }

  // `data` is the whole tensor, also for a packed operand.
  template <typename T>
  simd::HeadArray<T> Over(T* data) const {
    if (tokens == 0 || head_size == 0) return {data};
    if (!token_major) return {data, heads * tokens * head_size, tokens * head_size, head_size};
    const int64_t stride = packing ? packing->token_stride : heads * head_size;
    if (!packing) return {data, tokens * stride, head_size, stride};
    return {data + packing->offset, tokens * stride, packing->head_stride, stride};
  }

  // The offset and strides of a packed operand, in elements.
  struct Packing {
    int64_t offset;
    int64_t head_stride;
    int64_t token_stride;
  };

  int64_t batch;
  int64_t heads;
  int64_t tokens;
  int64_t head_size;
  bool token_major;
  std::optional<Packing> packing;
};

// A query, a key or a value during a run.
struct Operand {
  simd::HeadArray<const float> array() const { return sizes.Over(tensor.data<float>()); }

  Heads sizes;
  Tensor tensor;
};

// Returns a new operand, computed by applying `function` to each head of each token.
absl::StatusOr<Operand> MapHeads(
    const Operand& operand, Parallel& parallel,
    absl::FunctionRef<void(int64_t head, const float* in, float* out)> function);

// An array of at most four axes, read as broadcast to four.
template <typename T>
simd::HeadArray<const T> BroadcastHeads(const Tensor& tensor) {
  const Shape strides = BroadcastStrides(tensor.shape(), 4);
  return {tensor.data<T>(), strides[0], strides[1], strides[2], strides[3]};
}

// Returns `scale`, or 1 / sqrt(head_size) if it is 0.
float ScaleOrDefault(float scale, int64_t head_size);

// Reads a required attribute that counts heads.
int64_t ReadHeadCount(NodeReader& node, std::string_view name);

// The shape of an input, or nullopt if the input is absent.
std::optional<Dims> OptionalShape(const NodeInfo& node, int input);

// An input or an output of a running node. The tensor is null if the node does not have it.
Tensor OptionalInput(const RunContext& run, int input);
Tensor OptionalOutput(RunContext& run, int output);

// The value of a one-element integer input; kUnknown if it is not yet known or is negative.
int64_t KnownLength(const NodeInfo& node, int input);

// Rejects any of these inputs that is present and not of type `dtype`.
absl::Status CheckInputTypes(const NodeInfo& node, DType dtype, std::initializer_list<int> inputs);

// True if an input that broadcasts to the scores differs from sample to sample.
bool IsPerSample(const NodeInfo& node, int input);

// Returns 0 if every listed input that is present has batch axis 0 and no other input has a batch
// axis; otherwise nullopt.
std::optional<int> LeadingBatchAxis(const BatchContext& ctx, std::initializer_list<int> inputs);

}  // namespace onnxd
