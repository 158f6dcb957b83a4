#include "engine/ops/attention/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "engine/base/status.h"

namespace onnxd {

simd::HeadArray<const std::byte> AsBytes(const simd::HeadArray<const float>& array) {
  constexpr int64_t kWidth = sizeof(float);
  return {reinterpret_cast<const std::byte*>(array.data), array.batch_stride * kWidth,
          array.head_stride * kWidth, array.row_stride * kWidth};
}

void UpdateCache(const Tensor& past, const simd::HeadArray<const std::byte>& added,
                 absl::FunctionRef<CacheUpdate(int64_t)> update_of, Tensor& present,
                 Parallel& parallel) {
  if (present.size() == 0) return;
  const int64_t heads = present.dim(1);
  const int64_t capacity = present.dim(2);
  const int64_t token_bytes = present.dim(3) * ElementSize(present.dtype());

  // Writes the tokens [begin, end) of one head. `head` is a flat index over [batch, heads].
  const auto write_tokens = [&](int64_t head, int64_t begin, int64_t end) {
    const CacheUpdate update = update_of(head / heads);
    const int64_t first_added = std::clamp(update.kept, begin, end);
    const int64_t first_unused = std::clamp(update.kept + update.added, begin, end);
    std::byte* to = present.mutable_data() + head * capacity * token_bytes;
    const auto copy_past = [&](int64_t first, int64_t last, int64_t shift) {
      if (first == last) return;
      std::memcpy(to + first * token_bytes,
                  past.data() + (head * past.dim(2) + first + shift) * token_bytes,
                  (last - first) * token_bytes);
    };
    copy_past(begin, first_added, update.evicted);
    for (int64_t token = first_added; token < first_unused; ++token) {
      std::memcpy(to + token * token_bytes,
                  added.At(head / heads, head % heads, token - update.kept), token_bytes);
    }
    if (update.copies_rest) {
      copy_past(first_unused, end, 0);
    } else {
      std::memset(to + first_unused * token_bytes, 0, (end - first_unused) * token_bytes);
    }
  };
  constexpr int64_t kMinTaskBytes = 64 << 10;
  parallel.ForRanges(present.dim(0) * heads * capacity, kMinTaskBytes / token_bytes,
                     [&](int64_t begin, int64_t end, int /*worker*/) {
                       for (int64_t head = begin / capacity; head * capacity < end; ++head) {
                         write_tokens(head, std::max<int64_t>(begin - head * capacity, 0),
                                      std::min(end - head * capacity, capacity));
                       }
                     });
}

absl::StatusOr<Tensor> FollowBeams(const Tensor& cache, const Tensor& indirection, int64_t length) {
  ASSIGN_OR_RETURN(Tensor gathered, cache.Copy());
  if (cache.size() == 0) return gathered;
  const int64_t beams = indirection.dim(1);
  const Shape strides = Strides(cache.shape());
  for (int64_t sample = 0; sample < cache.dim(0); ++sample) {
    for (int64_t token = 0; token < length; ++token) {
      const int64_t beam = indirection.data<int32_t>()[sample * indirection.dim(2) + token];
      if (beam < 0 || beam >= beams) {
        return Invalid("cache_indirection holds beam %d, which is outside [0, %d]", beam,
                       beams - 1);
      }
      const int64_t source = sample - sample % beams + beam;
      for (int64_t head = 0; head < cache.dim(1); ++head) {
        const int64_t within = head * strides[1] + token * strides[2];
        std::copy_n(cache.data<float>() + source * strides[0] + within, cache.dim(3),
                    gathered.mutable_data<float>() + sample * strides[0] + within);
      }
    }
  }
  return gathered;
}

}  // namespace onnxd
