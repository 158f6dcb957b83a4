#include "engine/rewrite/optimize.h"

#include "engine/rewrite/arithmetic.h"
#include "engine/rewrite/common_values.h"
#include "engine/rewrite/convolution.h"
#include "engine/rewrite/quantized.h"

namespace onnxd {

absl::Status Optimize(Graph& graph, const OperatorRegistry& operators) {
  graph.RemoveUnused();
  MergeCommonValues(graph);
  Simplify(graph, operators);
  RecognizeFunctions(graph, operators);
  FuseQuantized(graph, operators);
  MoveChannelsLast(graph, operators);
  FuseConvolutions(graph, operators);
  FuseAttention(graph, operators);
  FuseProducts(graph, operators);
  HoistSelections(graph, operators);
  ChooseWinograd(graph);
  return absl::OkStatus();
}

}  // namespace onnxd
