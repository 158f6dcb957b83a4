#include "engine/generation/cached_attention.h"

namespace onnxd {

int64_t CachedAttention::Width(int input) const {
  const simd::PagedAttentionArgs& args = options_.args;
  const simd::PagedHeads& cache = args.cache;
  const int64_t widths[] = {args.query_heads * cache.key_size, cache.heads * cache.key_size,
                            cache.heads * cache.value_size};
  if (input <= kValue) {
    return options_.packed ? widths[0] + widths[1] + widths[2] : widths[input - kQuery];
  }
  return input <= kSines ? args.pairs : input == kSinks ? args.query_heads : cache.key_size;
}

absl::Status CachedAttention::Infer(InferContext& ctx) const {
  const int64_t tokens = ctx.input(kPlaces).dim(0);
  for (int i = kQuery; i < kInputCount; ++i) {
    if (!ctx.has_input(i)) continue;
    const int64_t size = MultiplySizes(i <= kSines ? tokens : 1, Width(i));
    if (ctx.input(i).dtype != DType::kFloat32 || SurelyDiffer(ctx.input(i).size(), size)) {
      return Invalid("input %d must hold %d floats", i, size);
    }
  }
  const simd::PagedAttentionArgs& args = options_.args;
  ctx.set_output_shape(0, Shape{tokens, 1, args.query_heads * args.cache.value_size});
  return absl::OkStatus();
}

std::optional<int> CachedAttention::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  for (int i = 0; i < kInputCount; ++i) {
    if (ctx.has_input(i) && ctx.batch_axis(i) != (i <= kSines ? 0 : BatchContext::kNoBatchAxis)) {
      return std::nullopt;
    }
  }
  return 0;
}

simd::VisibleKeys CachedAttention::KeysOf(const TokenPlace& place, bool is_cross) const {
  const KeyMask mask = options_.mask < 0 ? KeyMask() : place.masks[options_.mask];
  const int64_t end = is_cross ? place.source_length : place.position + 1;
  return {is_cross ? place.source_pages : place.pages,
          std::max(mask.first_key, options_.window > 0 ? end - options_.window : 0), end, mask.bias,
          mask.head_stride};
}

Kernel CachedAttention::Prepare(const PrepareContext& ctx) const {
  const int64_t tokens = ctx.input(kPlaces).dim(0);
  const int64_t keys_bytes = RoundUp(tokens * int64_t{sizeof(simd::VisibleKeys)}, kAlignment);
  Kernel kernel = [this, tokens, keys_bytes](RunContext& run) {
    const bool is_cross = !run.has_input(kKey);
    auto* keys = run.scratch<simd::VisibleKeys>();
    for (int64_t i = 0; i < tokens; ++i)
      keys[i] = KeysOf(run.input<TokenPlace>(kPlaces)[i], is_cross);

    simd::PagedAttentionArgs args = options_.args;
    args.tokens = std::span(keys, tokens);
    args.query = {run.input<float>(kQuery), Width(kQuery)};
    args.key = {run.input<float>(kKey), Width(kKey)};
    args.value = {run.input<float>(kValue), Width(kValue)};
    if (options_.packed) {
      args.key.data += args.query_heads * args.cache.key_size;
      args.value.data = args.key.data + args.cache.heads * args.cache.key_size;
    }
    args.output = run.output<float>(0);
    args.cosines = run.input<float>(kCosines);
    args.sines = run.input<float>(kSines);
    args.sinks = run.input<float>(kSinks);
    args.query_norm.weights = run.input<float>(kQueryNorm);
    args.key_norm.weights = run.input<float>(kKeyNorm);
    simd::AttendPaged(args, run.scratch() + keys_bytes, run.parallel());
    return absl::OkStatus();
  };
  return std::move(kernel).WithScratch(
      keys_bytes + simd::PagedAttentionScratchBytes(options_.args.cache, ctx.workers()));
}

}  // namespace onnxd
