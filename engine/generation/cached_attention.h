// The operator that takes the place of a decoder's attention, its Concat nodes and its masks.
#pragma once

#include <cstdint>

#include "engine/graph/operator.h"
#include "engine/kernels/attention/paged_attention.h"

namespace onnxd {

// What a mask comes to for one token.
struct KeyMask {
  // The keys before this one are hidden.
  int64_t first_key = 0;
  // Null if it changes no other score. Otherwise [heads, keys], with a stride that may be 0.
  const float* bias = nullptr;
  int64_t head_stride = 0;
};

// Where one token of a step belongs.
struct TokenPlace {
  // They have room for the token.
  float* const* pages;
  int64_t position;
  // The keys and values of the encoder's output.
  float* const* source_pages;
  int64_t source_length;
  const KeyMask* masks;
};

// Each input up to kSines has a row for each token, and the output is [tokens, 1, heads * size].
// Self-attention writes each token's key and value to its pages. Without those two inputs, the
// tokens attend to the encoder's output.
class CachedAttention final : public Operator {
 public:
  // kPlaces is uint8, and each of its rows holds a TokenPlace. The others are float32.
  enum Input : uint8_t {
    kPlaces,
    kQuery,
    kKey,
    kValue,
    kCosines,
    kSines,
    kSinks,
    kQueryNorm,
    kKeyNorm,
    kInputCount,
  };

  struct Options {
    // Without its pointers.
    simd::PagedAttentionArgs args;
    // Whether the three inputs are one, with a query, a key and a value in each row.
    bool packed = false;
    // The most keys that a token sees, its own included. 0 for all.
    int64_t window = 0;
    // An index into TokenPlace::masks, or -1.
    int mask = -1;
  };

  explicit CachedAttention(const Options& options) : options_(options) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kFloat32;
  }
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;

 private:
  // The floats in a row of an input, or in the whole of one that has no rows.
  int64_t Width(int input) const;
  simd::VisibleKeys KeysOf(const TokenPlace& place, bool is_cross) const;

  Options options_;
};

}  // namespace onnxd
