#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/report.h"

namespace onnxd {

// Sets the summary's flops and activation_bytes from the graph as imported. Dynamic input
// dimensions count as 1. If shape inference fails, the summary is unchanged.
void EstimateCost(const Graph& graph, ModelSummary& summary);

}  // namespace onnxd
