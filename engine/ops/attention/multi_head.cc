#include "engine/ops/attention/multi_head.h"

#include "engine/ops/attention/kv_cache.h"

namespace onnxd {

absl::StatusOr<MultiHead> MultiHead::Of(const Heads& query, const Heads& key, const Heads& value,
                                        std::optional<Dims> past_key,
                                        std::optional<Dims> past_value) {
  RETURN_IF_ERROR(CheckShape("the key, cut into heads,", key.Cached(key.tokens).shape(),
                             Shape{query.batch, key.heads, key.tokens, query.head_size}));
  RETURN_IF_ERROR(CheckShape("the value, cut into heads,", value.Cached(value.tokens).shape(),
                             Shape{query.batch, key.heads, key.tokens, value.head_size}));
  if (key.heads == 0 ||
      (IsKnown(key.heads) && IsKnown(query.heads) && query.heads % key.heads != 0)) {
    return Invalid("the query's heads must be a multiple of the key's %d", key.heads);
  }
  if (past_key.has_value() != past_value.has_value()) {
    return Invalid("the past keys and the past values must be given together");
  }
  if (!past_key) return MultiHead(query, key, value, 0);
  RETURN_IF_ERROR(CheckShape("the past key", *past_key, key.Cached(kUnknown).shape()));
  const int64_t past_length = (*past_key)[2];
  RETURN_IF_ERROR(CheckShape("the past value", *past_value, value.Cached(past_length).shape()));
  return MultiHead(query, key, value, past_length);
}

absl::StatusOr<MultiHead> MultiHead::WithFixedCapacity(int64_t length) const {
  MultiHead fixed = *this;
  fixed.fixed_capacity_ = fixed_capacity_.value_or(past_length_);
  fixed.past_length_ = length;
  if (IsKnown(fixed.capacity()) && fixed.keys() > fixed.capacity()) {
    return Invalid("%d past and %d new tokens do not fit in a cache of %d", length, key_.tokens,
                   fixed.capacity());
  }
  return fixed;
}

simd::AttentionSizes MultiHead::sizes() const {
  return {query_.batch, query_.heads,     query_.tokens,
          capacity(),   query_.head_size, value_.head_size};
}

double MultiHead::Flops() const {
  const int64_t scores = ElementCount(Shape{query_.batch, query_.heads, query_.tokens, capacity()});
  return 2.0 * static_cast<double>(scores) *
         static_cast<double>(query_.head_size + value_.head_size);
}

absl::Status MultiHead::Run(simd::AttentionArgs args, const Caches& caches, RunContext& run) const {
  const CacheUpdate update = {
      .kept = past_length_, .added = key_.tokens, .copies_rest = fixed_capacity_.has_value()};
  // Points `array` at the past and the new tokens together, and returns the tensor that holds them.
  const auto append = [&](const Heads& added, const Tensor& past, Tensor present,
                          simd::HeadArray<const float>& array) -> absl::StatusOr<Tensor> {
    if (!present && capacity() == added.tokens) return present;
    const Heads all = added.Cached(capacity());
    if (!present) {
      ASSIGN_OR_RETURN(present, Tensor::Allocate(DType::kFloat32, all.shape()));
    }
    UpdateCache(past, AsBytes(array), [&](int64_t) { return update; }, present, run.parallel());
    if (caches.beam_indirection) {
      ASSIGN_OR_RETURN(present, FollowBeams(present, caches.beam_indirection, past_length_));
    }
    array = all.Over(present.data<float>());
    return present;
  };
  ASSIGN_OR_RETURN(const Tensor keys, append(key_, caches.past_key, caches.present_key, args.key));
  ASSIGN_OR_RETURN(const Tensor values,
                   append(value_, caches.past_value, caches.present_value, args.value));
  if (!args.extent) {
    args.extent = [this](int64_t) { return simd::SequenceExtent{past_length_, this->keys()}; };
  }
  args.scores.keys = this->keys();
  Attend(args, run);
  return absl::OkStatus();
}

void MultiHead::Attend(simd::AttentionArgs& args, RunContext& run) const {
  args.sizes = sizes();
  args.group = query_.heads / key_.heads;
  args.scale = ScaleOrDefault(args.scale, query_.head_size);
  args.output = Output().Over(run.output<float>(0));
  simd::Attend(args, run.scratch(), run.parallel());
}

}  // namespace onnxd
