// A generator's graphs, with the meaning of each input and output.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

enum class PortRole : uint8_t {
  kTokens,
  kMask,       // Ones, for the past tokens and the new ones.
  kPositions,  // position_ids or cache_position.
  kSource,     // What the encoder takes or, for a decoder, what the encoder returned.
  kSourceMask,
  kPast,
  // One number each. Only a TokenStep has these two.
  kPastLength,
  kSourceLength,
};

// One input of a graph.
struct Port {
  // Whether the content follows from the lengths alone.
  bool is_positional() const {
    return role != PortRole::kTokens && role != PortRole::kSource && role != PortRole::kPast;
  }

  PortRole role;
  // For kPast, the index of its CacheEntry.
  int entry = -1;
};

// A past input and its present output.
struct CacheEntry {
  Shape ShapeFor(int64_t length) const;
  int64_t BytesPerToken() const { return ElementCount(shape) * ElementSize(dtype); }

  std::string name;
  DType dtype = DType::kUndefined;
  // For one token of one sequence.
  Shape shape;
  // The axis of the tokens.
  int axis = 0;
  // False for the keys and values of the encoder's output, which are computed once.
  bool grows = true;
};

// In tokens, for one run of one sequence.
struct Lengths {
  int64_t past = 0;
  int64_t added = 1;
  // Of the encoder's output.
  int64_t source = 0;
};

// Output 0 is the logits or, for an encoder, its hidden states.
struct DecoderGraph {
  // The shape that an input has in a run. Sizes that are not known stay so.
  Shape InputShape(size_t input, std::span<const CacheEntry> entries, const Lengths& lengths) const;
  // The content of a positional input.
  absl::StatusOr<Tensor> PositionalInput(size_t input, const Lengths& lengths) const;
  // `content` in the element type of an input.
  absl::StatusOr<Tensor> ConvertedInput(size_t input, const Tensor& content) const;
  // A compiled graph must be given the sizes that it was compiled for.
  absl::Status CheckInput(size_t input, const Tensor& content) const;
  const ValueInfo& input_info(size_t input) const { return graph.values[graph.inputs[input]]; }

  void RemoveUnusedInputs();

  Graph graph;
  // One for each input.
  std::vector<Port> ports;
  // The CacheEntry of each output from 1 on.
  std::vector<int> presents;
};

struct DecoderGraphs {
  // For probes. Seven differs from their other lengths.
  int64_t SampleSourceLength() const { return fixed_source_length > 0 ? fixed_source_length : 7; }

  std::optional<DecoderGraph> encoder;
  // The graph for an empty cache, if there is one for that alone.
  std::optional<DecoderGraph> first;
  DecoderGraph next;
  // Whether `next` may be given several tokens. Exporters trace the second graph of a pair with one
  // token, and may leave its causal mask out.
  bool next_takes_chunks = true;
  std::vector<CacheEntry> entries;
  // The length of the encoder's output, or 0 if it is dynamic.
  int64_t fixed_source_length = 0;
};

}  // namespace onnxd
