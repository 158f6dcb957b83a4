// How a graph runs on inputs of one set of shapes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

enum class Storage : uint8_t {
  kAbsent,    // Not needed, or absorbed by BindConstants.
  kConstant,  // In Plan::constants.
  kHeap,      // A graph input or output, strings, or anything whose shape the plan cannot tell.
  kArena,
  kView,  // Part of its step's first input.
};

struct Step {
  const Node* node = nullptr;
  // True if shapes depend on data, so that the node is inferred and prepared during the run.
  bool deferred = false;
  Kernel kernel;
  int64_t scratch_offset = 0;
  // The values outside the arena that no later step needs.
  absl::InlinedVector<ValueId, 4> releases;
};

// Immutable, and shared by the runs that use it. It points into its graph.
struct Plan {
  std::vector<Step> steps;
  // All by ValueId.
  std::vector<ValueInfo> infos;
  std::vector<Storage> storage;
  std::vector<Value> constants;
  std::vector<int64_t> offsets;
  int64_t arena_bytes = 0;
};

// Works out the shape arithmetic, prepares the kernels and lays out the arena. Only the inputs'
// shapes are looked at.
absl::StatusOr<Plan> MakePlan(const Graph& graph, std::span<const Value> inputs,
                              const RunEnvironment& environment);

}  // namespace onnxd
