#pragma once

#include "engine/base/limits.h"
#include "engine/base/precision.h"
#include "engine/graph/graph.h"

namespace onnxd {

// Makes an imported graph, and the subgraphs in it, ready for a Program: applies the rewrites if
// asked to, folds what is left to fold, packs the weights and frees their originals. Weights
// that the process already holds, for this model or another, are shared with that copy. Packing
// uses the threads of `load`, and stops when its control says to.
absl::Status Compile(Graph& graph, bool rewrites, const ModelLimits& limits,
                     const RunEnvironment& load, Precision precision = Precision::kFloat32);

// Renumbers the values that are still in use, since every plan copies the whole table.
void CompactValues(Graph& graph);

// About how much memory a compiled graph takes, apart from its tensors.
int64_t BookkeepingBytes(const Graph& graph);

}  // namespace onnxd
