// Finds the attention of a decoder, whether it is one operator or is spelled out.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/generation/cached_attention.h"
#include "engine/generation/token_step.h"

namespace onnxd {

// A value of [1 or heads, 1 or keys] that changes the scores, and depends on no content.
struct MaskTerm {
  bool operator==(const MaskTerm&) const = default;

  ValueId value;
  // If set, `value` is a condition, and the scores where it equals `fills_when` become `fill`.
  // Otherwise it is added to them.
  std::optional<bool> fills_when;
  float fill = 0;
};

// The values of a TokenStep that one CachedAttention needs.
struct AttentionSite {
  bool is_cross() const { return key == kNoValue; }

  // All but the place in a page and the number of the mask.
  CachedAttention::Options options;
  ValueId query = kNoValue;
  // Those of the new token, for self-attention.
  ValueId key = kNoValue;
  ValueId value = kNoValue;
  int key_entry = -1;
  int value_entry = -1;
  // In the order in which they are applied.
  std::vector<MaskTerm> masks;

  // Rotary tables of [positions, pairs], and the position if it is not the token's own.
  ValueId cosines = kNoValue;
  ValueId sines = kNoValue;
  ValueId rotary_position = kNoValue;
  ValueId sinks = kNoValue;
  // A sink of 0 for each head, unless `sinks` is given.
  bool smooth_softmax = false;
  ValueId query_norm = kNoValue;
  ValueId key_norm = kNoValue;
};

// By the value that each computes, which is output 0 of its node. Attention of any other form is
// left out.
absl::flat_hash_map<ValueId, AttentionSite> FindAttention(TokenStep& step,
                                                          std::span<const CacheEntry> entries);

}  // namespace onnxd
