#include "engine/rewrite/optimize.h"

#include "engine/rewrite/rules/common_values.h"
#include "engine/rewrite/rules/convolution.h"
#include "engine/rewrite/rules/passes.h"
#include "engine/rewrite/rules/quantized.h"
#include "engine/rewrite/rules/winograd.h"

namespace onnxd {

void Optimize(Graph& graph, const OperatorRegistry& operators) {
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
}

}  // namespace onnxd
