#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Turns the two ways in which quantizers write a model into 8-bit products with fused epilogues:
// float32 operators between DequantizeLinear and QuantizeLinear, and integer products followed by
// their scaling. Weights that stay with a float32 operator are dequantized, so that later passes
// see constants.
void FuseQuantized(Graph& graph, const OperatorRegistry& operators);

}  // namespace onnxd
