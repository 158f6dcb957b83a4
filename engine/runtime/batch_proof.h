#pragma once

#include <span>

#include "engine/graph/graph.h"
#include "engine/graph/report.h"

namespace onnxd {

// Proves, node by node, that no sample of a batch affects another. `graph` is as imported, before
// any rewrite; the specs name its inputs and outputs, in order.
Batching ProveSamplesIndependent(const Graph& graph, std::span<const ValueSpec> inputs,
                                 std::span<const ValueSpec> outputs);

}  // namespace onnxd
