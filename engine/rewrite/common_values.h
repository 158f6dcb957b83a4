#pragma once

#include "engine/graph/graph.h"

namespace onnxd {

// Computes once what the graph computes several times: equal small constants, equal nodes on equal
// inputs, and shape arithmetic whose results are the same symbols. Shape nodes come to read the
// first value of their shape, which leaves later values free to be fused away.
//
// It tells nodes apart by their attributes, so it runs before any rule has made nodes of its own.
void MergeCommonValues(Graph& graph);

}  // namespace onnxd
