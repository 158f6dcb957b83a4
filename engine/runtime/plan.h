// How a graph computes one set of outputs from inputs of one set of shapes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/runtime/token_matmuls.h"

namespace onnxd {

enum class Storage : uint8_t {
  kAbsent,    // Not needed, or absorbed by BindConstants.
  kConstant,  // In Plan::constants.
  kHeap,      // A graph input or output, strings, or anything whose shape the plan cannot tell.
  kArena,
  kView,    // Part of its step's first input.
  kPacked,  // Beside the same value of other requests. The packed run places it.
};

struct Step {
  const Node* node = nullptr;
  // True if shapes depend on data, so that the node is inferred and prepared during the run.
  bool deferred = false;
  // In a packed run, phase 2n + 1 is shared matmul n, and the even phases are the steps between.
  int phase = 0;
  Kernel kernel;
  int64_t scratch_offset = 0;
  // The values outside the arena that no later step needs.
  absl::InlinedVector<ValueId, 4> releases;
};

struct PackedValue {
  ValueId id;
  int64_t bytes;
  // The phases that write it and that last read it, or any view of it.
  int first_phase;
  int last_phase;
};

// Immutable, and shared by the runs that use it. It points into its graph.
struct Plan {
  std::vector<Step> steps;
  // These tables are all indexed by ValueId.
  std::vector<ValueInfo> infos;
  std::vector<Storage> storage;
  std::vector<Value> constants;
  std::vector<int64_t> offsets;
  // The graph's outputs, with kNoValue for those that are not wanted.
  std::vector<ValueId> outputs;
  int64_t arena_bytes = 0;
  // The size of the constants that were computed for this plan.
  int64_t folded_bytes = 0;

  // For a packed run. For each shared matmul, this request's rows; 0 if it cannot take part.
  std::vector<int64_t> shared_rows;
  std::vector<PackedValue> packed;
};

// Works out the shape arithmetic, prepares the kernels and lays out the arena. Only the inputs'
// shapes are looked at. `wanted` has a flag for each output of the graph, or is empty for all.
// `shared` is empty, unless the plan is for one request of a packed run.
absl::StatusOr<Plan> MakePlan(const Graph& graph, std::span<const Value> inputs,
                              std::span<const bool> wanted, std::span<const TokenMatMul> shared,
                              const RunEnvironment& environment);

}  // namespace onnxd
