#pragma once

#include "engine/graph/graph.h"

namespace onnxd {

// Picks the convolutions that gain most from Winograd's algorithm, within a bound on the memory
// that their larger weights take.
void ChooseWinograd(Graph& graph);

}  // namespace onnxd
