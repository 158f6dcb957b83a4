#pragma once

#include <span>
#include <string_view>

#include "engine/graph/graph.h"

namespace onnxd {

// Computes once what the graph computes several times: equal small constants, equal nodes on equal
// inputs, and shape arithmetic whose results are the same symbols. Shape nodes come to read the
// first value of their shape, which leaves later values free to be fused away.
//
// It tells nodes apart by their attributes, which do not show what a rule has made of an operator.
// So once rules have run, `only_types` must list the operators that are safe to compare.
void MergeCommonValues(Graph& graph, std::span<const std::string_view> only_types = {});

}  // namespace onnxd
