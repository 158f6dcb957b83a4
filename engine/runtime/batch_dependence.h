// How a value depends on the batch, as far as the proof in batch_proof.h can tell.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/graph/graph.h"

namespace onnxd {

struct BatchDependence {
  enum class Kind : uint8_t {
    // Neither shape nor content depends on which rows the batch holds, or on how many.
    kFixed,
    // It has rows on `axis`, as BatchContext defines that. Its other sizes are fixed.
    kRows,
    // Its shape is known, and its content may depend on the number of rows.
    kSizes,
  };

  // Exporters index a batch with Range(batch size). What comes of that depends on where a row
  // stands in its batch, until a lookup turns it into the row's own data.
  enum class Numbering : uint8_t {
    kNone,
    // A fixed value whose elements are all in [0, extent).
    kPositions,
    // Each element is its row's number times `extent`, plus something in [0, extent).
    kRowNumbers,
    // Along the last axis: the row's number, and then elements that depend on that row alone.
    kCoordinates,
    // Only its shape is of use.
    kLost,
  };

  Kind kind = Kind::kFixed;
  int axis = BatchContext::kNoBatchAxis;
  // For kRows: the size of one row's block on `axis`, if known.
  int64_t block = kUnknown;
  // For kSizes: a bit for each element that may depend on the number of rows.
  uint64_t varying = ~uint64_t{0};

  Numbering numbering = Numbering::kNone;
  int64_t extent = 1;
  // Whether nothing has been added to the multiples of `extent`.
  bool exact = true;
  // The node that numbered the rows.
  const Node* origin = nullptr;

  bool is_numbered() const { return kind == Kind::kRows && numbering != Numbering::kNone; }
};

// One node, with what is known of its operands.
struct ProofStep {
  const Node& node;
  const NodeInfo& info;
  // One for each input; kFixed for an absent one.
  std::span<const BatchDependence> inputs;
  int64_t batch_symbol;

  bool Is(std::string_view op_type) const { return node.domain.empty() && node.op_type == op_type; }
};

// The state of a Range over the batch, or of a lookup in which each row finds its own data.
// Nothing for any other node.
std::optional<BatchDependence> FollowSampleLookup(const ProofStep& step);

// Adds the numbering and block size to the state of output 0, whose kind and axis are settled.
void CarryNumbering(const ProofStep& step, BatchDependence& output);

}  // namespace onnxd
