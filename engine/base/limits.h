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
  // How many bytes constant folding may add beyond the size of its inputs. Nodes past this limit
  // are computed at run time.
  int64_t max_folded_bytes = int64_t{1} << 30;
  // The model is refused if constant folding takes longer than this.
  int64_t max_folding_seconds = 60;
};

}  // namespace onnxd
