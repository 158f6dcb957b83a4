// The two rules that fuse an Add or an activation into the node before it. They ask the node's
// operator what it accepts, through EpilogueOperator.
#pragma once

#include "engine/rewrite/rewrite.h"

namespace onnxd {

// Selects the nodes that a pass fuses into. Each pass has its own, because fusing too early would
// hide a larger pattern: the Add after a MatMul may be an attention mask.
using NodeFilter = bool (*)(const Node&);

template <typename... Operators>
bool IsAnyOf(const Node& node) {
  return (node.As<Operators>() || ...);
}

// The node that computes `value`, if more can be fused into it: it passes `filter`, has no
// activation yet, and gives a float32 tensor of known rank to a single reader. Otherwise null.
const Node* FusableProducer(const GraphEditor& graph, ValueId value, NodeFilter filter);

Rewrite FuseResidual(NodeFilter filter);
Rewrite FuseActivation(NodeFilter filter);

}  // namespace onnxd
