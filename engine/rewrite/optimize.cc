#include "engine/rewrite/optimize.h"

namespace onnxd {

absl::Status Optimize(Graph& graph, const OperatorRegistry& /*operators*/) {
  graph.RemoveUnused();
  return absl::OkStatus();
}

}  // namespace onnxd
