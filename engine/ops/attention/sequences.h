// One decoding step of a batch in which each sample has its own length: the positions of its new
// tokens, and which of its tokens the KV cache holds.
#pragma once

#include <cstdint>
#include <string_view>

#include "engine/ops/attention/kv_cache.h"
#include "engine/ops/attention/multi_head.h"

namespace onnxd {

class Sequences {
 public:
  // The arrays must outlive the object.
  struct Lengths {
    // The name of the input that holds `lengths`, for error messages.
    std::string_view name;
    // [batch]. Adding `length_offset` gives each sample's token count after this step, excluding
    // padding.
    const int32_t* lengths;
    int64_t length_offset = 0;
    // The input total_sequence_length, an upper bound on the lengths. If it equals the number of
    // new tokens, this step is the first prompt (prefill), which may be padded on the right.
    int64_t longest;
    // [batch], or null: how many of the new tokens are not padding.
    const int32_t* valid_queries = nullptr;
    // [batch, new tokens], or null.
    const int64_t* position_ids = nullptr;
    // If above 0, the cache evicts tokens but keeps at least this many, which must fit in its
    // capacity.
    int64_t cache_window = 0;
  };

  // Refuses lengths that contradict each other or the operands.
  static absl::StatusOr<Sequences> Of(const MultiHead& heads, const Lengths& lengths);

  int64_t ValidQueries(int64_t sample) const;
  int64_t RotaryPosition(int64_t sample, int64_t token) const;

  // What the queries attend to: the cached tokens and then the new ones.
  CacheUpdate Append(int64_t sample) const;
  // The position of the queries within the result of Append.
  simd::SequenceExtent Extent(int64_t sample) const;
  // The part of the result of Append that a sliding-window cache keeps.
  CacheUpdate Evict(int64_t sample) const;

 private:
  Sequences(const MultiHead& heads, const Lengths& lengths);

  absl::Status Check(int64_t sample) const;
  int64_t Total(int64_t sample) const { return given_.lengths[sample] + given_.length_offset; }
  int64_t Past(int64_t sample) const;
  // The number of tokens that had been written to the cache before this node, evicted ones
  // included.
  int64_t Written(int64_t sample) const;
  // How many of a sequence's `length` tokens the cache holds.
  int64_t Cached(int64_t length) const;

  Lengths given_;
  int64_t queries_;
  int64_t past_capacity_;
  // A layer without keys of its own reads another layer's present, which has this step's tokens.
  bool has_new_keys_;
  bool is_first_prompt_;
};

}  // namespace onnxd
