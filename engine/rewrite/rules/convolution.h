// The rewrites of convolutional networks.
#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Moves convolutions to channels-last images, and with them whatever lies between two of them, so
// that transpositions are left only at the borders of such a region.
void MoveChannelsLast(Graph& graph, const OperatorRegistry& operators);

// Folds padding, normalization, bias, residuals and activations into convolutions.
void FuseConvolutions(Graph& graph, const OperatorRegistry& operators);

}  // namespace onnxd
