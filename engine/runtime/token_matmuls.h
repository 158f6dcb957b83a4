// Finds the matmuls that requests of different lengths can share. See packed_run.h.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// A node that multiplies each row of its input 0 by the same weights, and is proved to compute each
// row of its output from that row of its operands alone.
struct TokenMatMul {
  // Whether the input has a row for each token, as A and a residual do. Every other input is the
  // same in all runs.
  bool HasRows(int input) const { return (row_inputs >> input & 1) != 0; }

  // The number of rows for one request, whose shapes are all known. Returns 0 if its rows cannot be
  // laid end to end with those of others, as when a residual is broadcast.
  int64_t Rows(const NodeInfo& operands) const;

  const Node* node;
  uint32_t row_inputs;
};

// In the order of the graph's nodes. The graph may be compiled, or as imported.
std::vector<TokenMatMul> FindTokenMatMuls(const Graph& graph);

// The info of an operand with `rows` rows in all, on its last axis but one.
ValueInfo WithRows(const ValueInfo& info, int64_t rows);

// Whether packing pays: the inputs have a dynamic length, and token matmuls along that length hold
// most of the weights. `graph` is as imported.
bool IsWorthPacking(const Graph& graph);

}  // namespace onnxd
