#include "engine/rewrite/optimize.h"

#include "engine/rewrite/arithmetic.h"
#include "engine/rewrite/common_values.h"
#include "engine/rewrite/convolution.h"
#include "engine/rewrite/quantized.h"
#include "engine/rewrite/winograd.h"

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
