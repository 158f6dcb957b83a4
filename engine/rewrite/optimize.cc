#include "engine/rewrite/optimize.h"

#include "engine/rewrite/common_values.h"

namespace onnxd {

absl::Status Optimize(Graph& graph, const OperatorRegistry& /*operators*/) {
  graph.RemoveUnused();
  MergeCommonValues(graph);
  return absl::OkStatus();
}

}  // namespace onnxd
