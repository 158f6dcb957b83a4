// What a decoder computes from a token's position alone: masks, rotary angles, position embeddings
// and the like. The graph's own nodes compute them, once for each position.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/generation/attention_sites.h"

namespace onnxd {

// The masks of one attention, or of all that have the same.
struct MaskRecipe {
  bool operator==(const MaskRecipe&) const = default;

  // Their values are indices into the PositionGraph's outputs.
  std::vector<MaskTerm> terms;
  int64_t heads;
  bool is_cross;
};

struct PositionGraph {
  // All its inputs are positional. Its first outputs are the features.
  DecoderGraph decoder;
  // The inputs of the token graph that it computes, for one token: each has 1 on its first axis.
  std::vector<ValueInfo> features;
  std::vector<MaskRecipe> masks;
};

struct PositionRow {
  // The bytes of the features, end to end.
  std::vector<std::byte> features;
  // One for each MaskRecipe. They point into `biases`.
  std::vector<KeyMask> masks;
  std::vector<Tensor> biases;
  Reservation reservation;
};

// Keeps the rows that it has computed, within a limit and for as long as the budget allows.
// Thread-safe.
class PositionTable {
 public:
  using Rows = std::vector<std::shared_ptr<const PositionRow>>;

  explicit PositionTable(PositionGraph graph);

  std::span<const ValueInfo> features() const { return graph_.features; }

  // A row for each of the tokens.
  absl::StatusOr<Rows> Find(std::span<const TokenPlace> tokens,
                            const RunEnvironment& environment) const;

 private:
  // The position, and the encoder's length if it matters.
  using Key = std::pair<int64_t, int64_t>;

  Key KeyOf(const TokenPlace& token) const;
  absl::StatusOr<std::shared_ptr<const PositionRow>> Compute(const TokenPlace& token,
                                                             const RunControl& control) const;
  int64_t HeldBytes() const;
  void Clear();

  const PositionGraph graph_;
  bool follows_source_;
  // Never reserve memory while holding this mutex.
  mutable absl::Mutex mutex_;
  mutable absl::flat_hash_map<Key, std::shared_ptr<const PositionRow>> rows_
      ABSL_GUARDED_BY(mutex_);
  mutable int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  const Reclaimable reclaimable_;
};

}  // namespace onnxd
