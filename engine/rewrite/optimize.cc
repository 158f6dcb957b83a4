#include "engine/rewrite/optimize.h"

#include "engine/rewrite/rules/passes.h"

namespace onnxd {

void Optimize(Graph& graph, const OperatorRegistry& operators, int64_t& winograd_budget) {
  MergeCommonValues(graph);
  Simplify(graph, operators);
  RecognizeFunctions(graph, operators);
  FuseQuantized(graph, operators);
  MoveChannelsLast(graph, operators);
  FuseConvolutions(graph, operators);
  FuseAttention(graph, operators);
  FuseMatMuls(graph, operators);
  HoistGathers(graph, operators);
  ChooseWinograd(graph, winograd_budget);
}

}  // namespace onnxd
