// Rewrites a TokenStep into a graph that advances any tokens of any sequences in one run. Its
// shapes depend on the number of tokens alone, so a longer past needs no new plan.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/generation/position_table.h"

namespace onnxd {

// Where one cross-attention keeps its keys and values.
struct SourceHeads {
  simd::PagedHeads heads;
  // Indices into the outputs of ResidentGraphs::source.
  int key_output;
  int value_output;
};

struct ResidentGraphs {
  // The inputs of `tokens`. The position table's features follow them.
  enum Input : uint8_t {
    kIds,     // [tokens, 1].
    kPlaces,  // As CachedAttention takes them.
    kWanted,  // int64[rows]: the tokens whose logits are wanted.
    kFirstFeature,
  };

  // Its output is the float32 logits of the wanted tokens. It has no ports.
  DecoderGraph tokens;
  std::unique_ptr<PositionTable> positions;
  int64_t page_floats = 0;

  // Computes the keys and values of the encoder's output, if any attention reads them.
  std::optional<DecoderGraph> source;
  std::vector<SourceHeads> source_heads;
  int64_t source_page_floats = 0;
};

// An error is the reason why the decoder cannot run that way.
absl::StatusOr<ResidentGraphs> MakeResidentGraphs(const DecoderGraphs& graphs,
                                                  const RunControl& control);

}  // namespace onnxd
