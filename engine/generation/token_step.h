// A decoder's graph, specialized for one token of one sequence.
//
// A causal decoder gives the same logits whether its tokens come together or one by one. So this
// graph defines them all. What follows from the position alone, such as masks and rotary angles, is
// split off into a PositionGraph. The rest has the same shapes at every position, and runs on many
// tokens at once as if they were the samples of a batch. See token_graph.h.
#pragma once

#include <array>
#include <vector>

#include "engine/generation/probe.h"

namespace onnxd {

struct TokenStep {
  // What a value depends on.
  enum class Origin : uint8_t {
    kWeights,
    kLengths,  // The position, or the length of the encoder's output.
    kContent,  // The tokens, the past or the encoder's output.
  };

  // The two probes differ in the position and, if it is dynamic, in the encoder's length.
  const Shape& shape(ValueId id, int probe = 0) const { return probes[probe][id].shape; }
  int64_t size(ValueId id) const { return probes[0][id].size(); }
  bool IsProbed(ValueId id) const { return probes[0][id].is_static() && probes[1][id].is_static(); }
  bool HasFixedShape(ValueId id) const { return IsProbed(id) && shape(id, 0) == shape(id, 1); }

  // No Shape node reads a value of kContent.
  DecoderGraph decoder;
  // The input of PortRole::kPastLength.
  ValueId position = kNoValue;
  // Indexed by ValueId.
  std::vector<Origin> origins;
  std::array<Lengths, 2> lengths;
  std::array<Probe, 2> probes;
};

// An error is the reason why the decoder has no such graph.
absl::StatusOr<TokenStep> MakeTokenStep(const DecoderGraphs& graphs, const RunControl& control);

// Specializes a graph for one token, after any number of others.
absl::Status SpecializeForOneToken(DecoderGraph& decoder, std::span<const CacheEntry> entries,
                                   const RunControl& control);

}  // namespace onnxd
