// Finds the values of a half-precision graph that must be rounded as the file says.
#pragma once

#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// True for Cast and CastLike.
bool IsCast(const Node& node);

// True if every element of the node's outputs is a copy of an input's element, or padding. Such a
// node gives the same numbers in any float type.
bool OnlyMovesElements(const Node& node);

// Indexed by ValueId. Skipping a rounding usually makes a result slightly more accurate. But
// comparisons, Floor, casts to integers and the like can turn that small difference into a
// different answer, so their inputs are marked. So is the elementwise arithmetic that leads to
// them, as in sizes, positions and masks, unless it follows a matmul, a reduction or the like,
// whose last bit differs between runtimes anyway.
std::vector<bool> FindValuesToRound(const Graph& graph);

}  // namespace onnxd
