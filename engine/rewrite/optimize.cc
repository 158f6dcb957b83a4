#include "engine/rewrite/optimize.h"

#include "engine/rewrite/common_values.h"
#include "engine/rewrite/convolution.h"

namespace onnxd {

absl::Status Optimize(Graph& graph, const OperatorRegistry& operators) {
  graph.RemoveUnused();
  MergeCommonValues(graph);
  MoveChannelsLast(graph, operators);
  FuseConvolutions(graph, operators);
  ChooseWinograd(graph);
  return absl::OkStatus();
}

}  // namespace onnxd
