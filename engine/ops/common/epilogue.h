// The interface through which rewrites fuse a following Add or activation into an operator.
#pragma once

#include <algorithm>

#include "engine/graph/graph.h"
#include "engine/kernels/elementwise/activation.h"

namespace onnxd {

// An operator whose kernel ends with activation(result + residual), applied while the result is
// still in cache.
//
// `node` is a copy of one of this operator's nodes. Its output is a float32 tensor of known rank.
// A method that returns true has updated the node's operator, inputs and type.
class EpilogueOperator {
 public:
  virtual ~EpilogueOperator() = default;

  // True if the node ends with an activation, after which nothing more can be fused. The other two
  // methods are called only if this returns false.
  virtual bool HasActivation() const = 0;

  virtual bool FuseActivation(const simd::Activation& activation, Node& node) const = 0;

  // Makes the node add the float32 value `residual`, whose shape the operator must check.
  virtual bool FuseResidual(const Graph& /*graph*/, ValueId /*residual*/, Node& /*node*/) const {
    return false;
  }

 protected:
  // Sets an input that may lie beyond the node's last one. Returns false if that input is already
  // set.
  static bool AddInput(Node& node, size_t input, ValueId value) {
    if (input >= node.inputs.size()) node.inputs.resize(input + 1, kNoValue);
    if (node.inputs[input] != kNoValue) return false;
    node.inputs[input] = value;
    return true;
  }

  // True if `value` has the shape of the node's output in every run.
  static bool HasOutputShape(const Graph& graph, const Node& node, ValueId value) {
    const ValueInfo& info = graph.values[value];
    return info.has_rank &&
           std::ranges::equal(info.shape, graph.values[node.outputs[0]].shape, SurelyEqual);
  }
};

}  // namespace onnxd
