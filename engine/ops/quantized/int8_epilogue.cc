// Epilogue fusion for the int8 matmuls and convolutions.
#include "engine/ops/image/layout.h"
#include "engine/ops/quantized/int8_operator.h"

namespace onnxd {

Node Int8Operator::NodeWithAllRoles(const Node& node, const simd::Activation& activation) const {
  MatMulForm all_roles;
  all_roles.alpha = form().alpha;
  all_roles.activation = activation;
  Node result = {.op_type = node.As<ImageOperator>() ? "Int8Conv" : "Int8MatMul",
                 .outputs = node.outputs,
                 .op = WithForm(all_roles)};
  for (int role = 0; role < kRoleCount; ++role) {
    const int input = form()[static_cast<Role>(role)];
    result.inputs.push_back(input < std::ssize(node.inputs) ? node.inputs[input] : kNoValue);
  }
  return result;
}

bool Int8Operator::FuseActivation(const simd::Activation& activation, Node& node) const {
  node = NodeWithAllRoles(node, activation);
  return true;
}

bool Int8Operator::FuseResidual(const Graph& graph, ValueId residual, Node& node) const {
  node = NodeWithAllRoles(node, {});
  return HasOutputShape(graph, node, residual) &&
         AddInput(node, static_cast<size_t>(Role::kAddend), residual);
}

}  // namespace onnxd
