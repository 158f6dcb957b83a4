// Imports a graph: its initializers, inputs, nodes and outputs.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/graph/subgraph.h"
#include "engine/import/nodes/node_order.h"
#include "engine/import/scope.h"

namespace onnxd {

// Imports the nodes in order. `owner` is the graph or function that lists them.
void ImportNodes(ImportState& state, Scope& scope, NodeList& nodes, const Place& owner);

// Defines the graph's initializers, and notes its declarations for the checks that follow.
void ImportConstants(ImportState& state, Scope& scope, onnx::GraphProto& proto, const Place& place);

// Appends the declared outputs to the scope's graph.
void ImportOutputs(ImportState& state, Scope& scope, onnx::GraphProto& proto, const Place& place);

// `inputs` are the types and shapes of the subgraph's formal inputs. The outer values that it reads
// are appended to `captured`. Null if it has errors, which are in the log.
std::shared_ptr<Subgraph> ImportSubgraph(ImportState& state, Scope& outer, onnx::GraphProto& proto,
                                         std::span<const ValueInfo> inputs, bool unreachable,
                                         const Place& place, std::vector<ValueId>& captured);

}  // namespace onnxd
