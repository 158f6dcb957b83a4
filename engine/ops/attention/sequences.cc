#include "engine/ops/attention/sequences.h"

#include <algorithm>

#include "engine/base/memory.h"

namespace onnxd {

Sequences::Sequences(const MultiHead& heads, const Lengths& lengths)
    : given_(lengths),
      queries_(heads.query().tokens),
      past_capacity_(heads.past_length()),
      has_new_keys_(heads.key().tokens > 0),
      is_first_prompt_(lengths.valid_queries == nullptr && lengths.longest == queries_) {}

absl::StatusOr<Sequences> Sequences::Of(const MultiHead& heads, const Lengths& lengths) {
  if (lengths.longest < 0) return Invalid("total_sequence_length is negative: %d", lengths.longest);
  const Sequences sequences(heads, lengths);
  for (int64_t sample = 0; sample < heads.query().batch; ++sample)
    RETURN_IF_ERROR(sequences.Check(sample));
  return sequences;
}

absl::Status Sequences::Check(int64_t sample) const {
  const int64_t added = ValidQueries(sample);
  if (added < 0 || added > queries_)
    return Invalid("query_seqlens holds %d, which is outside [0, %d]", added, queries_);
  const int64_t least = is_first_prompt_ && given_.cache_window == 0 ? 0 : added;
  if (Total(sample) < least || Total(sample) > given_.longest) {
    return Invalid(
        "by %s, sample %d has %d tokens in all, but %d are new and total_sequence_length is %d",
        given_.name, sample, Total(sample), added, given_.longest);
  }
  if (const int64_t cached = Cached(Written(sample)); cached > past_capacity_) {
    return Invalid("by %s, sample %d has %d past tokens, but past_key holds only %d", given_.name,
                   sample, cached, past_capacity_);
  }
  return absl::OkStatus();
}

int64_t Sequences::ValidQueries(int64_t sample) const {
  return given_.valid_queries != nullptr ? given_.valid_queries[sample] : queries_;
}

int64_t Sequences::Past(int64_t sample) const {
  return std::max<int64_t>(Total(sample) - ValidQueries(sample), 0);
}

int64_t Sequences::Written(int64_t sample) const {
  return has_new_keys_ ? Past(sample) : Total(sample);
}

int64_t Sequences::Cached(int64_t length) const {
  if (given_.cache_window == 0 || length <= past_capacity_) return length;
  // A full cache evicts as many tokens at once as the window allows.
  return length - RoundUp(length - past_capacity_, past_capacity_ - given_.cache_window + 1);
}

int64_t Sequences::RotaryPosition(int64_t sample, int64_t token) const {
  if (token >= ValidQueries(sample)) return 0;
  if (given_.position_ids == nullptr) return Past(sample) + token;
  // GroupQueryAttention is defined to read only the first id for a first prompt.
  return is_first_prompt_ ? std::min(given_.position_ids[0], kMaxElements) + token
                          : given_.position_ids[sample * queries_ + token];
}

CacheUpdate Sequences::Append(int64_t sample) const {
  return {.kept = Cached(Written(sample)), .added = has_new_keys_ ? ValidQueries(sample) : 0};
}

simd::SequenceExtent Sequences::Extent(int64_t sample) const {
  const int64_t evicted = Written(sample) - Cached(Written(sample));
  return {.first_query = Past(sample) - evicted,
          .valid_keys = Total(sample) - evicted,
          .first_mask_column = evicted};
}

CacheUpdate Sequences::Evict(int64_t sample) const {
  const int64_t kept = Cached(Total(sample));
  return {.kept = kept, .added = 0, .evicted = Extent(sample).valid_keys - kept};
}

}  // namespace onnxd
