// What the attention operators share: operands cut into heads, a cache of keys and values, masks.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "engine/graph/operator.h"
#include "engine/kernels/attention/attention.h"
#include "engine/ops/common/input_shapes.h"

namespace onnxd {

// An operand of [batch, heads, rows, depth], or of [batch, rows, heads * depth] if `joined`. At
// load its sizes may be symbolic.
struct Heads {
  // `heads` is the attribute that says how many there are; 0 if it is not given.
  static absl::StatusOr<Heads> Of(std::string_view name, Dims shape, int64_t heads);

  Shape shape() const;
  template <typename T>
  simd::HeadArray<T> Over(T* data) const {
    if (joined) return {data, rows * heads * depth, depth, heads * depth};
    return {data, heads * rows * depth, rows * depth, depth};
  }

  int64_t batch;
  int64_t heads;
  int64_t rows;
  int64_t depth;
  bool joined;
};

// The sizes of one attention node.
class MultiHead {
 public:
  // Refuses operands that do not fit together. The shapes of the past keys and values, if there
  // are any, are [batch, heads, rows, depth].
  static absl::StatusOr<MultiHead> Of(const Heads& query, const Heads& key, const Heads& value,
                                      std::optional<Dims> past_key, std::optional<Dims> past_value);

  const Heads& query() const { return query_; }
  const Heads& key() const { return key_; }
  const Heads& value() const { return value_; }
  int64_t past_rows() const { return past_rows_; }
  // Past and new.
  int64_t keys() const { return AddSizes(past_rows_, key_.rows); }

  Heads Output() const {
    return {query_.batch, query_.heads, query_.rows, value_.depth, query_.joined};
  }
  // The past keys or values, followed by the new ones.
  Heads Present(const Heads& fresh) const {
    return {fresh.batch, fresh.heads, keys(), fresh.depth, false};
  }
  Shape ScoresShape() const { return {query_.batch, query_.heads, query_.rows, keys()}; }
  simd::AttentionSizes sizes() const;
  double Flops() const;

  struct Cache {
    const float* past = nullptr;
    // Null if the node has no such output.
    float* present = nullptr;
  };
  // `args` holds the query, the new keys and values, the bias and the options. A scale of 0 stands
  // for the usual one. This fills the caches and output 0, with the kernel's scratch memory.
  absl::Status Run(simd::AttentionArgs args, Cache key_cache, Cache value_cache,
                   RunContext& run) const;

 private:
  MultiHead(const Heads& query, const Heads& key, const Heads& value, int64_t past_rows)
      : query_(query), key_(key), value_(value), past_rows_(past_rows) {}

  Heads query_;
  Heads key_;
  Heads value_;
  int64_t past_rows_;
};

// A float32 tensor of at most four axes, read as broadcast to four.
simd::HeadArray<const float> BroadcastHeads(const Tensor& tensor);

// The shape of an input, if the node has it.
std::optional<Dims> OptionalShape(const NodeInfo& node, int input);

// Refuses an input that is there and has another type.
absl::Status CheckInputTypes(const NodeInfo& node, DType dtype, std::initializer_list<int> inputs);

// True if each of these inputs that is there has rows on its first axis, and no other has any.
bool RowsLead(const BatchContext& ctx, std::initializer_list<int> inputs);

}  // namespace onnxd
