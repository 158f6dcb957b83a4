#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Merges each 1x1 convolution with a depthwise neighbour, or with the nodes that prepare its input,
// so that the images between them stay in cache. The last step of FuseConvolutions.
void FusePointwiseConvolutions(Graph& graph, const OperatorRegistry& operators);

}  // namespace onnxd
