#pragma once

#include "engine/graph/graph.h"

namespace onnxd {

// Makes each lookup in a large float32 table read it in the layout of a matmul's weights. A table
// that is tied to the head then has the head's bytes, so the store of weights holds only one of
// them, however the file spells the tie. Call this before Compile, and only for float32 precision.
void PackEmbeddings(Graph& graph);

}  // namespace onnxd
