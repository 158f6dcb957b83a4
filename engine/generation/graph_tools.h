// Edits and evaluations of graphs that have been imported but not compiled.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// Infers every node again from the infos that the graph's inputs now have. Folds the small values
// that have become constant, and replaces each If whose condition has by the branch that it takes.
// The remaining values keep their ids. After an error the graph is unusable.
absl::Status Specialize(Graph& graph, const RunControl& control);

// Appends a node with one output, and infers it. With no `op`, it is the newest version of the
// ai.onnx operator `op_type`. With no `output`, it computes a new value.
absl::StatusOr<ValueId> AppendNode(Graph& graph, Node node, ValueId output = kNoValue);
// Returns `value` itself if it has that type.
absl::StatusOr<ValueId> AppendCast(Graph& graph, ValueId value, DType type,
                                   const std::string& place);
// Adds an int64 vector, for shapes and axes.
absl::StatusOr<ValueId> AddInts(Graph& graph, Dims values);

// Runs a node without a plan, on the values in `table`, which is indexed by ValueId and receives
// the results. Of the nodes with subgraphs, only If can be run.
absl::Status EvaluateNode(const Node& node, std::span<Value> table,
                          const RunEnvironment& environment);
// Runs a whole graph that way. It suits small graphs whose shapes differ in every run.
absl::StatusOr<std::vector<Value>> EvaluateGraph(const Graph& graph, std::span<const Value> inputs,
                                                 const RunEnvironment& environment);

}  // namespace onnxd
