// How a value depends on the batch, as far as the proof in batch_proof.h can tell.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/graph/graph.h"

namespace onnxd {

struct BatchDependence {
  enum class Kind : uint8_t {
    // Neither shape nor content depends on the samples in the batch, or on their number.
    kBatchInvariant,
    // `axis` is its batch axis, as BatchContext defines that. Its other sizes are fixed.
    kBatched,
    // A shape-like tensor, such as Shape's output: its own shape is known, but its elements may
    // depend on the batch size.
    kShapeValue,
  };

  // Exporters index a batch with Range(batch size). A value computed from that depends on a
  // sample's position in the batch, until a Gather uses it to look up the sample's own data.
  enum class IndexPattern : uint8_t {
    kNone,
    // Batch-invariant offsets in [0, extent), such as Range(sequence length).
    kOffsets,
    // Each element is its sample's index times `extent`, plus something in [0, extent).
    kSampleIndices,
    // GatherND index tuples. Along the last axis: the sample's index, and then elements that depend
    // on that sample alone.
    kCoordinates,
    // The content depends on the indices in a way that the proof cannot follow.
    kUntracked,
  };

  Kind kind = Kind::kBatchInvariant;
  int axis = BatchContext::kNoBatchAxis;
  // For kBatched: the size of one sample's block on `axis`, if known.
  int64_t block = kUnknown;
  // For kShapeValue: a bit for each element that may depend on the batch size.
  uint64_t varying = ~uint64_t{0};

  IndexPattern pattern = IndexPattern::kNone;
  // For kSampleIndices, the stride in sample * extent + offset. For kOffsets, the upper bound.
  int64_t extent = 1;
  // Whether nothing has been added to the multiples of `extent`.
  bool offset_is_zero = true;
  // The Range node that produced the indices.
  const Node* origin = nullptr;

  bool holds_sample_indices() const {
    return kind == Kind::kBatched && pattern != IndexPattern::kNone;
  }
};

// One node, with what is known of its operands.
struct ProofStep {
  const Node& node;
  const NodeInfo& info;
  // One for each input; kBatchInvariant for an absent one.
  std::span<const BatchDependence> inputs;
  int64_t batch_symbol;

  bool Is(std::string_view op_type) const { return node.domain.empty() && node.op_type == op_type; }
};

// Returns the output's dependence for Range(0, batch size, 1), or for a Gather or GatherND in which
// each sample indexes only its own data. Otherwise nullopt.
std::optional<BatchDependence> FollowSampleLookup(const ProofStep& step);

// Adds the index pattern and block size to the state of output 0, whose kind and axis are already
// set.
void PropagateIndexPattern(const ProofStep& step, BatchDependence& output);

}  // namespace onnxd
