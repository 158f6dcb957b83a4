#pragma once

#include <cstdint>

namespace onnxd {

// Bounds on what a model may ask of the engine, set well above what real models need. A refusal
// names the server flag of the same name: --max-nodes, --max-rank and so on.
struct ModelLimits {
  // Counted after functions are expanded, subgraphs included.
  int64_t max_nodes = 1'000'000;
  int64_t max_rank = 32;
  int64_t max_subgraph_depth = 24;
  int64_t max_function_depth = 32;
  // How many bytes folded constants may add to those that they are computed from. What is left
  // over is computed when the model runs.
  int64_t max_folded_bytes = int64_t{1} << 30;
  // Folding that is still going on after this long refuses the model.
  int64_t max_folding_seconds = 60;
};

}  // namespace onnxd
