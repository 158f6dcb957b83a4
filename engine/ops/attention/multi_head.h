// Sizes and runs an attention node whose samples all have the same number of past tokens.
#pragma once

#include <cstdint>
#include <optional>

#include "engine/ops/attention/heads.h"

namespace onnxd {

class MultiHead {
 public:
  // Refuses operands that do not fit together. The shapes of the past keys and values, if there
  // are any, are [batch, heads, tokens, head_size].
  static absl::StatusOr<MultiHead> Of(const Heads& query, const Heads& key, const Heads& value,
                                      std::optional<Dims> past_key, std::optional<Dims> past_value);

  // The same node if past and present have one fixed capacity, of which the past fills `length`
  // tokens. The length may be kUnknown.
  absl::StatusOr<MultiHead> WithFixedCapacity(int64_t length) const;

  const Heads& query() const { return query_; }
  const Heads& key() const { return key_; }
  const Heads& value() const { return value_; }
  int64_t past_length() const { return past_length_; }
  // The total number of keys, past and new.
  int64_t keys() const { return AddSizes(past_length_, key_.tokens); }
  // The tokens that the present keys and values have space for.
  int64_t capacity() const { return fixed_capacity_.value_or(keys()); }

  Heads Output() const {
    return {query_.batch, query_.heads, query_.tokens, value_.head_size, query_.token_major};
  }
  Shape PresentKeyShape() const { return key_.Cached(capacity()).shape(); }
  Shape PresentValueShape() const { return value_.Cached(capacity()).shape(); }
  Shape ScoresShape() const { return {query_.batch, query_.heads, query_.tokens, keys()}; }
  // The kernel's sizes, with the full capacity as the number of keys.
  simd::AttentionSizes sizes() const;
  double Flops() const;

  // Null tensors stand for inputs and outputs that the node does not have.
  struct Caches {
    Tensor past_key;
    Tensor past_value;
    Tensor present_key;
    Tensor present_value;
    // See FollowBeams.
    Tensor beam_indirection;
  };
  // `args` holds the query, the new keys and values, the masks and the options. A scale of 0 stands
  // for the default. This fills the present caches and output 0, with the kernel's scratch memory.
  absl::Status Run(simd::AttentionArgs args, const Caches& caches, RunContext& run) const;

  // The last step of Run, for `args` whose keys and values already include the past.
  void Attend(simd::AttentionArgs& args, RunContext& run) const;

 private:
  MultiHead(const Heads& query, const Heads& key, const Heads& value, int64_t past_length)
      : query_(query), key_(key), value_(value), past_length_(past_length) {}

  Heads query_;
  Heads key_;
  Heads value_;
  int64_t past_length_;
  std::optional<int64_t> fixed_capacity_;
};

}  // namespace onnxd
